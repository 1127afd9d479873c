apiVersion: baton.dev/v1alpha1
kind: InferencePool
metadata: {name: tiny}
spec: {model: {name: tiny}}
