apiVersion: v2
name: baton
description: An operator that serves language models on separate prefill and decode vLLM engines
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars, which the sidecar router needs, are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
keywords: [vllm, inference, llm, nixl]
