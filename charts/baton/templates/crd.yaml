{{- if .Values.crd.install }}
# Written by scripts/generate from the pool model. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencepools.baton.dev
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec:
  group: baton.dev
  scope: Namespaced
  names:
    kind: InferencePool
    singular: inferencepool
    plural: inferencepools
    shortNames:
    - pdpool
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.model.name
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.reason
    - name: Prefill
      type: string
      jsonPath: .status.prefill.ready
    - name: Decode
      type: string
      jsonPath: .status.decode.ready
    - name: Revision
      type: string
      jsonPath: .status.revision
    - name: URL
      type: string
      jsonPath: .status.url
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    schema:
      openAPIV3Schema:
        description: A model served on prefill and decode vLLM engines, behind one OpenAI-compatible address.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 253
          spec:
            properties:
              model:
                properties:
                  name:
                    description: A Hugging Face repository, or a directory that the engines can read.
                    maxLength: 1024
                    pattern: ^[^-\s]
                    type: string
                  revision:
                    maxLength: 256
                    pattern: ^[^-\s]\S*$
                    type: string
                    description: The commit to load. Pin it, so that every engine has the same weights.
                  servedName:
                    maxLength: 256
                    pattern: ^[^-\s]\S*$
                    type: string
                    description: What clients put in `model`. By default, `name`.
                  aliases:
                    description: More names that clients may put in `model`. The router resolves them, so a change restarts no engine.
                    items:
                      maxLength: 256
                      pattern: ^[^-\s]\S*$
                      type: string
                    maxItems: 16
                    type: array
                  tokenSecret:
                    properties:
                      name:
                        description: The name of a Secret in the pool's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      key:
                        description: The key within the Secret.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: The Hugging Face token for a gated or private model. `baton up` uses your own login or `HF_TOKEN`.
                  weights:
                    properties:
                      claimName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: A PersistentVolumeClaim in the pool's namespace.
                      hostPath:
                        maxLength: 1024
                        pattern: ^/
                        type: string
                        description: A directory on each node, or on this machine under `baton up`.
                      subPath:
                        maxLength: 1024
                        pattern: ^[^/]
                        type: string
                        description: A directory within the volume.
                    type: object
                    description: A volume that already holds the model's files, so that nothing is downloaded.
                    x-kubernetes-validations:
                    - rule: has(self.claimName) != has(self.hostPath)
                      message: needs exactly one of claimName and hostPath
                  cache:
                    properties:
                      claimName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                        description: A PersistentVolumeClaim in the pool's namespace.
                      hostPath:
                        maxLength: 1024
                        pattern: ^/
                        type: string
                        description: A directory on each node, or on this machine under `baton up`.
                      subPath:
                        maxLength: 1024
                        pattern: ^[^/]
                        type: string
                        description: A directory within the volume.
                    type: object
                    description: A volume that keeps downloads and compiled kernels from one pod to the next.
                    x-kubernetes-validations:
                    - rule: has(self.claimName) != has(self.hostPath)
                      message: needs exactly one of claimName and hostPath
                  dtype:
                    enum:
                    - auto
                    - half
                    - float16
                    - bfloat16
                    - float
                    - float32
                    type: string
                    description: The type of weights and activations.
                  quantization:
                    maxLength: 256
                    pattern: ^[^-\s]\S*$
                    type: string
                    description: The quantization method, such as `fp8`. By default, the model's own.
                  kvCacheDtype:
                    maxLength: 256
                    pattern: ^[^-\s]\S*$
                    type: string
                    description: The type of the KV cache, such as `fp8`.
                  maxLength:
                    minimum: 1
                    type: integer
                    description: The most tokens in a prompt and its reply. By default, the model's own limit.
                  loadFormat:
                    maxLength: 256
                    pattern: ^[^-\s]\S*$
                    type: string
                    description: How weights are read, such as `runai_streamer`, or `dummy` for random ones.
                  trustRemoteCode:
                    description: Run Python code from the model's repository.
                    type: boolean
                    default: false
                  adapters:
                    description: LoRA adapters. Every engine loads them all.
                    items:
                      properties:
                        name:
                          description: What clients put in `model` to use this adapter.
                          maxLength: 128
                          pattern: ^[^-=,\s][^=,\s]*$
                          type: string
                        path:
                          description: A Hugging Face repository, or a directory that the engines can read.
                          maxLength: 1024
                          pattern: ^[^,]+$
                          type: string
                      required:
                      - name
                      - path
                      type: object
                    maxItems: 64
                    type: array
                  updatable:
                    description: Change `checkpoint` and `adapters` in place, with no restart. It turns the network policy on.
                    type: boolean
                    default: false
                  checkpoint:
                    properties:
                      path:
                        description: A directory that the engines can read, with all the model's weights. Each version needs its own.
                        maxLength: 1024
                        pattern: ^/
                        type: string
                      version:
                        description: The name of these weights, such as `"40"`. Replies carry it in `x-baton-weights-version`.
                        maxLength: 128
                        pattern: ^[A-Za-z0-9][-._:+A-Za-z0-9]*$
                        type: string
                    required:
                    - path
                    - version
                    type: object
                    description: Weights to serve in place of the model's own. It needs `updatable`.
                    x-kubernetes-validations:
                    - rule: self.version != 'default'
                      message: cannot be default, which names the weights that an engine starts with
                      fieldPath: .version
                required:
                - name
                type: object
                description: The model to serve.
                x-kubernetes-validations:
                - rule: '!has(self.adapters) || self.adapters.all(a, self.adapters.exists_one(b, b.name == a.name) && a.name != (has(self.servedName) ? self.servedName : self.name))'
                  message: each needs a name of its own, other than the model's
                  fieldPath: .adapters
                - rule: '!has(self.aliases) || self.aliases.all(a, a != (has(self.servedName) ? self.servedName : self.name) && !(has(self.adapters) && self.adapters.exists(b, b.name == a)))'
                  message: none may be the name of the model or of an adapter
                  fieldPath: .aliases
                - rule: '!has(self.checkpoint) || self.updatable'
                  message: needs spec.model.updatable. To start engines from a checkpoint instead, put its path in spec.model.name
                  fieldPath: .checkpoint
                - rule: "!self.updatable || !has(self.adapters) || self.adapters.all(a, a.name.matches('^[A-Za-z0-9][-._:+@A-Za-z0-9]*$'))"
                  message: in an updatable pool, a name is letters, digits and -._:+@, since vLLM unloads an adapter by its URL
                  fieldPath: .adapters
              topology:
                description: An aggregated pool has decode engines only, and each serves requests whole. Embedding models need it.
                enum:
                - Disaggregated
                - Aggregated
                type: string
                default: Disaggregated
              replicas:
                maximum: 10000
                minimum: 0
                type: integer
                description: Engines in all, split by `ratio`, with at least one of each role. Zero stops them. `kubectl scale` sets it.
              ratio:
                maxLength: 8
                pattern: ^([1-9][0-9]?:[1-9][0-9]?|agentic|chat)$
                type: string
                description: 'Prefill to decode engines: `"3:1"`, `agentic` (3:1) or `chat` (1:2). Without `replicas`, it is the size too.'
              engine:
                properties:
                  imagePullSecrets:
                    description: Secrets for pulling the image.
                    items:
                      properties:
                        name:
                          description: The name of a Secret in the pool's namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                          type: string
                      required:
                      - name
                      type: object
                    type: array
                  tolerations:
                    description: Taints that the pods tolerate.
                    items:
                      properties:
                        key:
                          type: string
                          description: The taint's key.
                        operator:
                          enum:
                          - Exists
                          - Equal
                          type: string
                          description: Whether any value is tolerated, or only `value`.
                        value:
                          type: string
                          description: The taint's value.
                        effect:
                          enum:
                          - ''
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The taint's effect. By default, any.
                        tolerationSeconds:
                          type: integer
                          description: How long a `NoExecute` taint is tolerated.
                      type: object
                    type: array
                  nodeSelector:
                    description: Labels that a node must have.
                    type: object
                    additionalProperties:
                      type: string
                  podTemplate:
                    type: object
                    description: An overlay on the pod template. Containers, env and volumes merge by name.
                    x-kubernetes-preserve-unknown-fields: true
                  image:
                    maxLength: 512
                    pattern: ^\S+$
                    type: string
                    description: An image with vLLM and NIXL, by tag or digest. By default, vLLM's own, at the version that Baton tests.
                  args:
                    description: More `vllm serve` arguments for both roles. Template, tokenizer and parser flags belong here.
                    items:
                      maxLength: 4096
                      type: string
                      x-kubernetes-validations:
                      - rule: "!self.matches(r'^-[-\\w.]+ ')"
                        message: a flag and its value must be two items of the list, or be joined by =
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --model --served-model-name --revision --lora-modules'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: Baton sets this from spec.model
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --tensor-parallel-size -tp --pipeline-parallel-size -pp --nnodes -n --node-rank -r --master-addr --headless --device-ids --data-parallel-size-local -dpl --data-parallel-rank -dpn --data-parallel-start-rank -dpr --data-parallel-address -dpa --data-parallel-hybrid-lb -dph --data-parallel-external-lb -dpe --data-parallel-multi-port-external-lb -dpm --data-parallel-size -dp'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: Baton sets this from each role's tensorParallel, dataParallel, pipelineParallel and nodes
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --prefill-context-parallel-size -pcp'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: 'NIXL cannot move the KV cache of this layout: use tensorParallel and nodes'
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --host --port --uds --grpc --root-path --ssl-keyfile --ssl-certfile --config --shutdown-timeout --disable-log-stats'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: Baton sets how an engine listens, reports and stops, and this flag would change that
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --api-key --hf-token'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: 'this would put a secret on a command line: use spec.router.engineKeySecret or spec.model.tokenSecret'
                    maxItems: 64
                    type: array
                  env:
                    description: More environment variables for both roles.
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 128
                          pattern: ^[^=\s]+$
                          type: string
                        value:
                          maxLength: 4096
                          type: string
                          description: Its value.
                        valueFrom:
                          type: object
                          description: A source for the value, as in a pod. `baton up` takes such a variable from its own environment.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - rule: "!(self.name in ['VLLM_NIXL_SIDE_CHANNEL_HOST', 'VLLM_NIXL_SIDE_CHANNEL_PORT', 'VLLM_PORT', 'VLLM_API_KEY'])"
                        message: Baton sets each engine's address and ports, and takes its key from spec.router.engineKeySecret
                        fieldPath: .name
                      - rule: '!(has(self.value) && has(self.valueFrom))'
                        message: cannot be given together with value
                        fieldPath: .valueFrom
                    maxItems: 64
                    type: array
                  device:
                    description: What the engines run on. CPU engines need a CPU build of vLLM.
                    enum:
                    - GPU
                    - CPU
                    type: string
                    default: GPU
                  gpuResource:
                    description: The resource that pods request for each GPU, such as `nvidia.com/mig-3g.40gb` or `amd.com/gpu`.
                    maxLength: 253
                    pattern: ^[a-z0-9][-.a-z0-9]*/[a-zA-Z0-9][-._a-zA-Z0-9]*$
                    type: string
                    default: nvidia.com/gpu
                  simulate:
                    description: 'Run simulated engines, which need no GPU and no download. `args: [--profile, NAME]` sets their speed.'
                    type: boolean
                    default: false
                  restricted:
                    description: Run engines as user 2000 with no capabilities, as the Pod Security level `restricted` demands.
                    type: boolean
                    default: false
                  startupTimeout:
                    description: How long an engine may take to download and load the model.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be above zero
                    default: 30m
                  rdma:
                    properties:
                      resource:
                        maxLength: 256
                        pattern: ^[^-\s]\S*$
                        type: string
                        description: The resource that the RDMA device plugin advertises, such as `rdma/ib`.
                      count:
                        description: How many of that resource each pod requests.
                        maximum: 1024
                        minimum: 1
                        type: integer
                        default: 1
                      networks:
                        description: Multus network attachments for each pod.
                        items:
                          maxLength: 256
                          pattern: ^[^-\s]\S*$
                          type: string
                        type: array
                      devices:
                        description: The devices that UCX may use, such as `mlx5_0:1`. By default, all.
                        items:
                          maxLength: 256
                          pattern: ^[^-\s]\S*$
                          type: string
                        type: array
                    type: object
                    description: Move the KV cache over InfiniBand, RoCE or EFA. Unless `restricted`, pods also get `IPC_LOCK`.
                  transfer:
                    properties:
                      backend:
                        description: NIXL's backend. UCX covers InfiniBand, RoCE and TCP, and AWS EFA needs `LIBFABRIC`.
                        maxLength: 256
                        pattern: ^[^-\s]\S*$
                        type: string
                        default: UCX
                      config:
                        description: "The NIXL connector's `kv_connector_extra_config`, such as `{num_threads: 8}`."
                        properties:
                          backends:
                            description: 'Refused: set `backend` instead.'
                            items:
                              type: string
                            type: array
                          bidirectional_kv_xfer:
                            description: Must be false.
                            type: boolean
                          kv_lease_duration:
                            description: Seconds that a prefill engine keeps a prompt, 30 or more.
                            type: integer
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: '!has(self.backends)'
                          message: Baton sets this from spec.engine.transfer.backend
                          fieldPath: .backends
                        - rule: '!has(self.kv_lease_duration) || self.kv_lease_duration >= 30'
                          message: 'must be 30 or more, in seconds with no quotes: the router counts on that long a lease'
                          fieldPath: .kv_lease_duration
                        - rule: '!has(self.bidirectional_kv_xfer) || !self.bidirectional_kv_xfer'
                          message: 'must be false, with no quotes: decode engines would keep blocks for pulls that Baton never asks for'
                          fieldPath: .bidirectional_kv_xfer
                    type: object
                    description: How NIXL moves the KV cache. By default, with UCX and vLLM's settings.
                  kvOffload:
                    properties:
                      memory:
                        description: The tier of each engine, such as `256Gi`, or 0 for none. It is added to the memory of the engine's pods.
                        minimum: 0
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                        x-kubernetes-int-or-string: true
                    required:
                    - memory
                    type: object
                    description: Keep KV cache that no longer fits on the GPUs in CPU memory, and reload it instead of computing it again.
                    x-kubernetes-validations:
                    - rule: "type(self.memory) == int ? self.memory == 0 || self.memory >= 1000000 : self.memory.matches('^(0|[0-9]{7,}|[0-9]{4,}(k|Ki)|[.0-9]+[MGTPE]i?)$')"
                      message: 'is too small for a tier: give it a unit, as in 256Gi, or make it 0 for none'
                      fieldPath: .memory
                type: object
                description: What the engines of both roles share.
                default:
                  device: GPU
                  gpuResource: nvidia.com/gpu
                  simulate: false
                  restricted: false
                  startupTimeout: 30m
              prefill:
                properties:
                  replicas:
                    maximum: 10000
                    minimum: 0
                    type: integer
                    description: Engines of this role. One, unless `spec.replicas` or `spec.ratio` sets the size.
                  nodes:
                    description: Pods that one engine spans. Its GPUs are split evenly among them.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    default: 1
                  tensorParallel:
                    description: GPUs that share each layer.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    default: 1
                  dataParallel:
                    description: Ranks in one engine, each with its own GPUs and KV cache.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    default: 1
                  pipelineParallel:
                    description: Stages that share a rank's layers, each on `tensorParallel` GPUs. Only for an aggregated pool.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    default: 1
                  expertParallel:
                    description: Spread a mixture-of-experts model's experts over all of an engine's GPUs.
                    type: boolean
                    default: false
                  maxSequences:
                    minimum: 1
                    type: integer
                    description: The most requests in a batch.
                  maxBatchedTokens:
                    minimum: 1
                    type: integer
                    description: The most tokens in one step.
                  gpuMemoryFraction:
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    description: The share of each GPU's memory that vLLM takes.
                    minimum: 0
                  gpuResource:
                    maxLength: 253
                    pattern: ^[a-z0-9][-.a-z0-9]*/[a-zA-Z0-9][-._a-zA-Z0-9]*$
                    type: string
                    description: This role's kind of GPU, in place of that of `spec.engine`.
                  nodeSelector:
                    description: More labels that this role's nodes must have, over those of `spec.engine`.
                    type: object
                    additionalProperties:
                      type: string
                  tolerations:
                    description: More taints that this role's pods tolerate.
                    items:
                      properties:
                        key:
                          type: string
                          description: The taint's key.
                        operator:
                          enum:
                          - Exists
                          - Equal
                          type: string
                          description: Whether any value is tolerated, or only `value`.
                        value:
                          type: string
                          description: The taint's value.
                        effect:
                          enum:
                          - ''
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The taint's effect. By default, any.
                        tolerationSeconds:
                          type: integer
                          description: How long a `NoExecute` taint is tolerated.
                      type: object
                    type: array
                  cpu:
                    minimum: 0
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                    x-kubernetes-int-or-string: true
                    description: CPU for each pod. NIXL keeps one core busy per GPU.
                  memory:
                    minimum: 0
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                    x-kubernetes-int-or-string: true
                    description: Memory for each pod, not counting `spec.engine.kvOffload`.
                  sharedMemory:
                    description: The size of `/dev/shm`, not counting `spec.engine.kvOffload`. What is used of it counts as the pod's memory.
                    minimum: 0
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                    x-kubernetes-int-or-string: true
                    default: 16Gi
                  args:
                    description: More `vllm serve` arguments for this role, after those of `spec.engine`.
                    items:
                      maxLength: 4096
                      type: string
                      x-kubernetes-validations:
                      - rule: "!self.matches(r'^-[-\\w.]+ ')"
                        message: a flag and its value must be two items of the list, or be joined by =
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --model --served-model-name --revision --lora-modules'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: Baton sets this from spec.model
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --tensor-parallel-size -tp --pipeline-parallel-size -pp --nnodes -n --node-rank -r --master-addr --headless --device-ids --data-parallel-size-local -dpl --data-parallel-rank -dpn --data-parallel-start-rank -dpr --data-parallel-address -dpa --data-parallel-hybrid-lb -dph --data-parallel-external-lb -dpe --data-parallel-multi-port-external-lb -dpm --data-parallel-size -dp'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: Baton sets this from each role's tensorParallel, dataParallel, pipelineParallel and nodes
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --prefill-context-parallel-size -pcp'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: 'NIXL cannot move the KV cache of this layout: use tensorParallel and nodes'
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --host --port --uds --grpc --root-path --ssl-keyfile --ssl-certfile --config --shutdown-timeout --disable-log-stats'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: Baton sets how an engine listens, reports and stops, and this flag would change that
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --api-key --hf-token'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: 'this would put a secret on a command line: use spec.router.engineKeySecret or spec.model.tokenSecret'
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --chat-template --chat-template-content-format --default-chat-template-kwargs --trust-request-chat-template --tokenizer --tokenizer-mode --tokenizer-revision --skip-tokenizer-init --code-revision --trust-remote-code --tool-call-parser --tool-parser-plugin --enable-auto-tool-choice --exclude-tools-when-tool-choice-none --reasoning-parser --reasoning-parser-plugin --tool-strict-level --mm-processor-kwargs --media-io-kwargs --interleave-mm-strings --hf-overrides --hf-config-path --dtype --quantization -q --kv-cache-dtype --max-model-len --load-format --block-size --attention-backend --attention-config -ac --quantization-config --disable-hybrid-kv-cache-manager --no-disable-hybrid-kv-cache-manager'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: 'both roles must agree on this flag: move it to spec.engine.args'
                    maxItems: 64
                    type: array
                  env:
                    description: More environment variables for this role, over those of `spec.engine`.
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 128
                          pattern: ^[^=\s]+$
                          type: string
                        value:
                          maxLength: 4096
                          type: string
                          description: Its value.
                        valueFrom:
                          type: object
                          description: A source for the value, as in a pod. `baton up` takes such a variable from its own environment.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - rule: "!(self.name in ['VLLM_NIXL_SIDE_CHANNEL_HOST', 'VLLM_NIXL_SIDE_CHANNEL_PORT', 'VLLM_PORT', 'VLLM_API_KEY'])"
                        message: Baton sets each engine's address and ports, and takes its key from spec.router.engineKeySecret
                        fieldPath: .name
                      - rule: '!(has(self.value) && has(self.valueFrom))'
                        message: cannot be given together with value
                        fieldPath: .valueFrom
                    maxItems: 64
                    type: array
                  podTemplate:
                    type: object
                    description: An overlay on this role's pod template, applied after that of `spec.engine`.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: The engines that read prompts.
                default:
                  nodes: 1
                  tensorParallel: 1
                  dataParallel: 1
                  pipelineParallel: 1
                  expertParallel: false
                  sharedMemory: 16Gi
                x-kubernetes-validations:
                - rule: self.tensorParallel * self.pipelineParallel * self.dataParallel % self.nodes == 0 && (self.nodes % self.dataParallel == 0 || self.dataParallel % self.nodes == 0)
                  message: must split the engine's GPUs evenly, so that a pod holds whole ranks or an equal part of one
                  fieldPath: .nodes
              decode:
                properties:
                  replicas:
                    maximum: 10000
                    minimum: 0
                    type: integer
                    description: Engines of this role. One, unless `spec.replicas` or `spec.ratio` sets the size.
                  nodes:
                    description: Pods that one engine spans. Its GPUs are split evenly among them.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    default: 1
                  tensorParallel:
                    description: GPUs that share each layer.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    default: 1
                  dataParallel:
                    description: Ranks in one engine, each with its own GPUs and KV cache.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    default: 1
                  pipelineParallel:
                    description: Stages that share a rank's layers, each on `tensorParallel` GPUs. Only for an aggregated pool.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    default: 1
                  expertParallel:
                    description: Spread a mixture-of-experts model's experts over all of an engine's GPUs.
                    type: boolean
                    default: false
                  maxSequences:
                    minimum: 1
                    type: integer
                    description: The most requests in a batch.
                  maxBatchedTokens:
                    minimum: 1
                    type: integer
                    description: The most tokens in one step.
                  gpuMemoryFraction:
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    description: The share of each GPU's memory that vLLM takes.
                    minimum: 0
                  gpuResource:
                    maxLength: 253
                    pattern: ^[a-z0-9][-.a-z0-9]*/[a-zA-Z0-9][-._a-zA-Z0-9]*$
                    type: string
                    description: This role's kind of GPU, in place of that of `spec.engine`.
                  nodeSelector:
                    description: More labels that this role's nodes must have, over those of `spec.engine`.
                    type: object
                    additionalProperties:
                      type: string
                  tolerations:
                    description: More taints that this role's pods tolerate.
                    items:
                      properties:
                        key:
                          type: string
                          description: The taint's key.
                        operator:
                          enum:
                          - Exists
                          - Equal
                          type: string
                          description: Whether any value is tolerated, or only `value`.
                        value:
                          type: string
                          description: The taint's value.
                        effect:
                          enum:
                          - ''
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The taint's effect. By default, any.
                        tolerationSeconds:
                          type: integer
                          description: How long a `NoExecute` taint is tolerated.
                      type: object
                    type: array
                  cpu:
                    minimum: 0
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                    x-kubernetes-int-or-string: true
                    description: CPU for each pod. NIXL keeps one core busy per GPU.
                  memory:
                    minimum: 0
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                    x-kubernetes-int-or-string: true
                    description: Memory for each pod, not counting `spec.engine.kvOffload`.
                  sharedMemory:
                    description: The size of `/dev/shm`, not counting `spec.engine.kvOffload`. What is used of it counts as the pod's memory.
                    minimum: 0
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                    x-kubernetes-int-or-string: true
                    default: 16Gi
                  args:
                    description: More `vllm serve` arguments for this role, after those of `spec.engine`.
                    items:
                      maxLength: 4096
                      type: string
                      x-kubernetes-validations:
                      - rule: "!self.matches(r'^-[-\\w.]+ ')"
                        message: a flag and its value must be two items of the list, or be joined by =
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --model --served-model-name --revision --lora-modules'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: Baton sets this from spec.model
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --tensor-parallel-size -tp --pipeline-parallel-size -pp --nnodes -n --node-rank -r --master-addr --headless --device-ids --data-parallel-size-local -dpl --data-parallel-rank -dpn --data-parallel-start-rank -dpr --data-parallel-address -dpa --data-parallel-hybrid-lb -dph --data-parallel-external-lb -dpe --data-parallel-multi-port-external-lb -dpm --data-parallel-size -dp'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: Baton sets this from each role's tensorParallel, dataParallel, pipelineParallel and nodes
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --prefill-context-parallel-size -pcp'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: 'NIXL cannot move the KV cache of this layout: use tensorParallel and nodes'
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --host --port --uds --grpc --root-path --ssl-keyfile --ssl-certfile --config --shutdown-timeout --disable-log-stats'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: Baton sets how an engine listens, reports and stops, and this flag would change that
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --api-key --hf-token'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: 'this would put a secret on a command line: use spec.router.engineKeySecret or spec.model.tokenSecret'
                      - rule: "!(self.matches(r'^-[-\\w]') && ' --chat-template --chat-template-content-format --default-chat-template-kwargs --trust-request-chat-template --tokenizer --tokenizer-mode --tokenizer-revision --skip-tokenizer-init --code-revision --trust-remote-code --tool-call-parser --tool-parser-plugin --enable-auto-tool-choice --exclude-tools-when-tool-choice-none --reasoning-parser --reasoning-parser-plugin --tool-strict-level --mm-processor-kwargs --media-io-kwargs --interleave-mm-strings --hf-overrides --hf-config-path --dtype --quantization -q --kv-cache-dtype --max-model-len --load-format --block-size --attention-backend --attention-config -ac --quantization-config --disable-hybrid-kv-cache-manager --no-disable-hybrid-kv-cache-manager'.indexOf(' ' + self.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)"
                        message: 'both roles must agree on this flag: move it to spec.engine.args'
                    maxItems: 64
                    type: array
                  env:
                    description: More environment variables for this role, over those of `spec.engine`.
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 128
                          pattern: ^[^=\s]+$
                          type: string
                        value:
                          maxLength: 4096
                          type: string
                          description: Its value.
                        valueFrom:
                          type: object
                          description: A source for the value, as in a pod. `baton up` takes such a variable from its own environment.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - rule: "!(self.name in ['VLLM_NIXL_SIDE_CHANNEL_HOST', 'VLLM_NIXL_SIDE_CHANNEL_PORT', 'VLLM_PORT', 'VLLM_API_KEY'])"
                        message: Baton sets each engine's address and ports, and takes its key from spec.router.engineKeySecret
                        fieldPath: .name
                      - rule: '!(has(self.value) && has(self.valueFrom))'
                        message: cannot be given together with value
                        fieldPath: .valueFrom
                    maxItems: 64
                    type: array
                  podTemplate:
                    type: object
                    description: An overlay on this role's pod template, applied after that of `spec.engine`.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: The engines that write replies.
                default:
                  nodes: 1
                  tensorParallel: 1
                  dataParallel: 1
                  pipelineParallel: 1
                  expertParallel: false
                  sharedMemory: 16Gi
                x-kubernetes-validations:
                - rule: self.tensorParallel * self.pipelineParallel * self.dataParallel % self.nodes == 0 && (self.nodes % self.dataParallel == 0 || self.dataParallel % self.nodes == 0)
                  message: must split the engine's GPUs evenly, so that a pod holds whole ranks or an equal part of one
                  fieldPath: .nodes
              objectives:
                properties:
                  ttft:
                    description: The time to the first token that a request should meet.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be above zero
                    default: 3s
                  tpot:
                    description: The mean time per later token that a request should meet.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be above zero
                    default: 50ms
                type: object
                description: The latency that the router and the autoscaler aim for.
                default:
                  ttft: 3s
                  tpot: 50ms
              router:
                properties:
                  policy:
                    description: How the engines for a request are chosen.
                    enum:
                    - latency
                    - round-robin
                    - queue-depth
                    - cache-aware
                    - sticky
                    - kv-cost
                    - load
                    type: string
                    default: latency
                  disaggregate:
                    description: Whether a request is split over a prefill and a decode engine. `auto` lets the policy decide for each.
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                    default: auto
                  load:
                    properties:
                      prefill:
                        description: How the load of a prefill engine is measured.
                        enum:
                        - kv-blocks-ratio
                        - remaining-steps
                        type: string
                        default: kv-blocks-ratio
                      decode:
                        description: How the load of a decode engine is measured.
                        enum:
                        - kv-blocks-ratio
                        - remaining-steps
                        type: string
                        default: remaining-steps
                      topK:
                        description: Pick at random among this many of the least loaded engines.
                        minimum: 1
                        type: integer
                        default: 1
                    type: object
                    description: Settings of the `load` policy.
                    default:
                      prefill: kv-blocks-ratio
                      decode: remaining-steps
                      topK: 1
                  rebalance:
                    properties:
                      enabled:
                        description: Move running requests off a decode engine that is short of KV room.
                        type: boolean
                        default: false
                      threshold:
                        description: The share of an engine's KV cache in use above which requests move off it.
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        minimum: 0
                        default: 0.9
                      order:
                        description: Which requests move first.
                        enum:
                        - shortest
                        - longest
                        - latest
                        - waiting
                        type: string
                        default: shortest
                      concurrency:
                        description: The most requests that one router rebalances at a time.
                        minimum: 1
                        type: integer
                        default: 2
                    type: object
                    description: Live migration between healthy decode engines.
                    default:
                      enabled: false
                      threshold: 0.9
                      order: shortest
                      concurrency: 2
                  scrapeInterval:
                    description: How often a router reads each engine's metrics.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be above zero
                    default: 500ms
                  maxQueue:
                    description: The most requests that may wait in one router. The next one gets 429.
                    minimum: 1
                    type: integer
                    default: 4096
                  queueTimeout:
                    description: How long a request may wait in the router before it gets 503.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be above zero
                    default: 5m
                  stallTimeout:
                    description: How long an engine that has work may make no progress before its requests move elsewhere.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be above zero
                    default: 1m
                  keepAliveWhileQueued:
                    description: Send keep-alives to a stream that waits in the queue too. A refusal after the first is an event, not a status.
                    type: boolean
                    default: false
                  corsOrigins:
                    description: The origins of web pages that may call the pool, such as `https://chat.example.com`, or `*` for all.
                    items:
                      maxLength: 256
                      pattern: ^(\*|[a-z][-+.a-z0-9]*://[^/\s*A-Z]+)$
                      type: string
                    maxItems: 64
                    type: array
                  logLevel:
                    description: The least severe message that the router logs.
                    enum:
                    - debug
                    - info
                    - warning
                    - error
                    type: string
                    default: info
                  requestLog:
                    description: Log one JSON line per request. It never holds the prompt or the reply.
                    type: boolean
                    default: true
                  generateDelimiter:
                    description: What ends each object in a `/generate` stream.
                    enum:
                    - newline
                    - nul
                    type: string
                    default: newline
                  tenants:
                    description: Weights, priorities and limits of the tenants that keys name. One that is not listed has the defaults.
                    items:
                      properties:
                        name:
                          description: The name that follows a key in the keys file.
                          maxLength: 63
                          pattern: ^[a-zA-Z0-9][-._a-zA-Z0-9]{0,62}$
                          type: string
                        weight:
                          description: Its share of the engines' time, relative to the other tenants of its priority that have requests.
                          maximum: 1000
                          minimum: 0.001
                          type: number
                          x-kubernetes-validations:
                          - rule: self >= 0.001
                            message: must be at least 0.001
                          default: 1.0
                        priority:
                          description: Its class. A tenant with a lower number is served first, and refused last.
                          maximum: 1000
                          minimum: -1000
                          type: integer
                          default: 0
                        maxConcurrent:
                          minimum: 1
                          type: integer
                          description: The most requests that it may have waiting or running. The next one gets 429.
                        requestsPerMinute:
                          minimum: 1
                          type: integer
                          description: The most requests that it may send in a minute.
                        tokensPerMinute:
                          minimum: 1
                          type: integer
                          description: The most prompt and output tokens that it may use in a minute.
                      required:
                      - name
                      type: object
                    maxItems: 128
                    type: array
                  imagePullSecrets:
                    description: Secrets for pulling the image.
                    items:
                      properties:
                        name:
                          description: The name of a Secret in the pool's namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                          type: string
                      required:
                      - name
                      type: object
                    type: array
                  tolerations:
                    description: Taints that the pods tolerate.
                    items:
                      properties:
                        key:
                          type: string
                          description: The taint's key.
                        operator:
                          enum:
                          - Exists
                          - Equal
                          type: string
                          description: Whether any value is tolerated, or only `value`.
                        value:
                          type: string
                          description: The taint's value.
                        effect:
                          enum:
                          - ''
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The taint's effect. By default, any.
                        tolerationSeconds:
                          type: integer
                          description: How long a `NoExecute` taint is tolerated.
                      type: object
                    type: array
                  nodeSelector:
                    description: Labels that a node must have.
                    type: object
                    additionalProperties:
                      type: string
                  podTemplate:
                    type: object
                    description: An overlay on the pod template. Containers, env and volumes merge by name.
                    x-kubernetes-preserve-unknown-fields: true
                  mode:
                    description: Run routers in pods of their own, or one in each decode pod.
                    enum:
                    - Deployment
                    - Sidecar
                    type: string
                    default: Deployment
                  replicas:
                    description: Router pods, in Deployment mode.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    default: 1
                  image:
                    maxLength: 512
                    pattern: ^\S+$
                    type: string
                    description: The Baton image, by tag or digest. By default, the operator's.
                  resources:
                    properties:
                      requests:
                        type: object
                        description: What the scheduler sets aside.
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                          x-kubernetes-int-or-string: true
                      limits:
                        type: object
                        description: The most that the container may use.
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                          x-kubernetes-int-or-string: true
                    type: object
                    description: The router container's resources.
                  service:
                    properties:
                      type:
                        description: How the Service is exposed.
                        enum:
                        - ClusterIP
                        - NodePort
                        - LoadBalancer
                        type: string
                        default: ClusterIP
                      annotations:
                        description: Annotations on the Service, such as a cloud load balancer's.
                        type: object
                        additionalProperties:
                          type: string
                    type: object
                    description: The Service that clients call.
                    default:
                      type: ClusterIP
                  apiKeysSecret:
                    properties:
                      name:
                        description: The name of a Secret in the pool's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      key:
                        description: The key within the Secret.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: The keys that clients may use, each line being `KEY` or `KEY TENANT`. Without it, no key is needed.
                  engineKeySecret:
                    properties:
                      name:
                        description: The name of a Secret in the pool's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      key:
                        description: The key within the Secret.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: A key that engines demand and the router presents.
                  tlsSecret:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The name of a `kubernetes.io/tls` Secret. With it, the Service speaks HTTPS.
                  otlpEndpoint:
                    pattern: ^https?://\S+$
                    type: string
                    description: The OTLP/HTTP collector that receives spans, such as `http://collector:4318`.
                type: object
                description: The router. Changing how it routes restarts nothing.
                default:
                  policy: latency
                  disaggregate: auto
                  load:
                    prefill: kv-blocks-ratio
                    decode: remaining-steps
                    topK: 1
                  rebalance:
                    enabled: false
                    threshold: 0.9
                    order: shortest
                    concurrency: 2
                  scrapeInterval: 500ms
                  maxQueue: 4096
                  queueTimeout: 5m
                  stallTimeout: 1m
                  keepAliveWhileQueued: false
                  logLevel: info
                  requestLog: true
                  generateDelimiter: newline
                  mode: Deployment
                  replicas: 1
                  service:
                    type: ClusterIP
                x-kubernetes-validations:
                - rule: '!has(self.tenants) || self.tenants.all(a, self.tenants.exists_one(b, b.name == a.name))'
                  message: each needs a name of its own
                  fieldPath: .tenants
              endpoint:
                properties:
                  name:
                    description: The name of the Service that the pools share.
                    maxLength: 63
                    pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                    type: string
                  weight:
                    description: This pool's share of the requests for a model that others serve too. With 0 it takes none, unless all have 0.
                    maximum: 1000000
                    minimum: 0
                    type: integer
                    default: 100
                required:
                - name
                type: object
                description: An address to share with other pools of this namespace. A change restarts no engine.
              autoscaling:
                properties:
                  minReplicas:
                    description: The fewest engines in all. An awake pool has one of each role at least; with 0, an idle pool has none.
                    maximum: 1024
                    minimum: 0
                    type: integer
                    default: 1
                  maxReplicas:
                    description: The most engines in all.
                    maximum: 1024
                    minimum: 1
                    type: integer
                  prefill:
                    properties:
                      minReplicas:
                        description: The fewest engines of this role while the pool is awake.
                        maximum: 1024
                        minimum: 1
                        type: integer
                        default: 1
                      maxReplicas:
                        maximum: 1024
                        minimum: 1
                        type: integer
                        description: The most engines of this role.
                    type: object
                    description: Bounds on the prefill engines.
                    default:
                      minReplicas: 1
                  decode:
                    properties:
                      minReplicas:
                        description: The fewest engines of this role while the pool is awake.
                        maximum: 1024
                        minimum: 1
                        type: integer
                        default: 1
                      maxReplicas:
                        maximum: 1024
                        minimum: 1
                        type: integer
                        description: The most engines of this role.
                    type: object
                    description: Bounds on the decode engines.
                    default:
                      minReplicas: 1
                  gpuBudget:
                    minimum: 1
                    type: integer
                    description: The most GPUs that the pool's engines may hold, those still draining included.
                  policy:
                    description: 'How the roles are sized: from demand and the objectives, or one engine at a time by a simple rule.'
                    enum:
                    - demand
                    - queue
                    - thresholds
                    type: string
                    default: demand
                  thresholds:
                    properties:
                      load:
                        description: Whether a role's load is that of its average engine or of its busiest.
                        enum:
                        - mean
                        - max
                        type: string
                        default: mean
                      prefillHighTokens:
                        description: Add a prefill engine at this many prompt tokens waiting per engine.
                        minimum: 1
                        type: integer
                        default: 8192
                      prefillLowTokens:
                        description: Remove a prefill engine below this many prompt tokens waiting per engine.
                        minimum: 0
                        type: integer
                        default: 800
                      decodeHighUsage:
                        description: Add a decode engine when requests need this share of an engine's KV cache.
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                        default: 0.9
                      decodeLowUsage:
                        description: Remove a decode engine when requests need less than this share of an engine's KV cache.
                        minimum: 0
                        type: number
                        default: 0.6
                    type: object
                    description: Settings of the `thresholds` policy.
                    default:
                      load: mean
                      prefillHighTokens: 8192
                      prefillLowTokens: 800
                      decodeHighUsage: 0.9
                      decodeLowUsage: 0.6
                    x-kubernetes-validations:
                    - rule: self.prefillLowTokens < self.prefillHighTokens && double(self.decodeLowUsage) < double(self.decodeHighUsage)
                      message: each low threshold must be below its high one
                  interval:
                    description: How often the size is decided.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be above zero
                    default: 10s
                  scaleDownWindow:
                    description: How long an engine must have been surplus before it is removed.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be above zero
                    default: 2m
                  idleTimeout:
                    description: 'With `minReplicas: 0`, how long the pool must have had no request before its last engines go.'
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be above zero
                    default: 15m
                  wakeTimeout:
                    description: 'With `minReplicas: 0`, how long a request waits in the router for an engine before it gets 503.'
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be above zero
                    default: 10m
                  recommendOnly:
                    description: Report each decision in the status and as an event, but leave the pool at the size that its spec gives.
                    type: boolean
                    default: false
                required:
                - maxReplicas
                type: object
                description: Size each role from demand. Without it, the pool keeps the size that you give.
              drainTimeout:
                description: How long an engine that is going away may take to finish the requests that cannot move.
                maxLength: 32
                pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                type: string
                x-kubernetes-validations:
                - rule: self.matches('[1-9]')
                  message: must be above zero
                default: 35m
              rollout:
                properties:
                  maxUnavailable:
                    description: The most engines that a rollout takes out of service at a time. 0 needs `maxSurge`.
                    maximum: 1024
                    minimum: 0
                    type: integer
                    default: 1
                  maxSurge:
                    description: The extra engines that each role runs while its engines are replaced. They need spare GPUs.
                    maximum: 1024
                    minimum: 0
                    type: integer
                    default: 0
                  canaryTime:
                    description: How long the first new engine of each role carries traffic before the rollout goes on.
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be above zero
                    default: 1m
                  check:
                    properties:
                      prompt:
                        description: Sent to `/v1/completions` as it is, with no chat template, for at most 64 tokens at temperature 0.
                        maxLength: 4096
                        minLength: 1
                        type: string
                      answerContains:
                        description: Text that the answer must contain. Case matters.
                        maxLength: 256
                        minLength: 1
                        type: string
                    required:
                    - prompt
                    - answerContains
                    type: object
                    description: What each new engine must answer before it gets any traffic. Changing it restarts nothing.
                type: object
                description: How engines are replaced.
                default:
                  maxUnavailable: 1
                  maxSurge: 0
                  canaryTime: 1m
                x-kubernetes-validations:
                - rule: self.maxUnavailable > 0 || self.maxSurge > 0
                  message: cannot be 0 while maxSurge is 0, since no engine could then be replaced
                  fieldPath: .maxUnavailable
              networkPolicy:
                properties:
                  scrapers:
                    description: Who else may reach the engines' HTTP ports, such as Prometheus. Each is a NetworkPolicy `from` entry.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  trainers:
                    description: Who may reach every port of the engines, to pause them and push weights. Each is a `from` entry too.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                type: object
                description: Keep engine ports private to the pool and the operator. `{}` turns it on, and so does `model.updatable`.
              inheritLabels:
                description: Which of the pool's own labels its pods get, such as a team's or a queue's. A change replaces the pods.
                items:
                  maxLength: 317
                  pattern: ^([-.a-z0-9]+/)?[-._a-zA-Z0-9]+$
                  type: string
                  x-kubernetes-validations:
                  - rule: "!self.startsWith('baton.dev/')"
                    message: labels under baton.dev/ are Baton's own
                maxItems: 32
                type: array
            required:
            - model
            type: object
            description: What to run.
            x-kubernetes-validations:
            - rule: '!(has(self.replicas) || has(self.ratio)) || !(has(self.prefill.replicas) || has(self.decode.replicas))'
              message: give either spec.replicas and spec.ratio, or each role's replicas; kubectl scale needs the first form
              fieldPath: .replicas
            - rule: self.topology != 'Aggregated' || !(has(self.ratio) || has(self.prefill.replicas) && self.prefill.replicas > 0)
              message: 'an aggregated pool has decode engines only: remove spec.ratio and spec.prefill.replicas'
              fieldPath: .topology
            - rule: "self.router.mode != 'Sidecar' || has(self.autoscaling) && !self.autoscaling.recommendOnly || (!has(self.replicas) && !has(self.ratio) ? has(self.decode.replicas) && (self.decode.replicas >= 2 || self.decode.replicas == 0 && (self.topology == 'Aggregated' || has(self.prefill.replicas) && self.prefill.replicas == 0)) : has(self.replicas) && self.replicas == 0 ? true : self.topology == 'Aggregated' ? has(self.replicas) && self.replicas >= 2 : [(!has(self.ratio) ? '1:1' : self.ratio == 'agentic' ? '3:1' : self.ratio == 'chat' ? '1:2' : self.ratio).split(':')].all(r, [int(r[0]) + int(r[1])].all(parts, [has(self.replicas) ? self.replicas : parts].all(total, total > 2 && (2 * total * int(r[0]) + parts) / (2 * parts) <= total - 2))))"
              message: Sidecar needs at least two decode engines, so that one serves while the other is replaced
              fieldPath: .router.mode
            - rule: self.topology == 'Aggregated' || self.prefill.tensorParallel % self.decode.tensorParallel == 0 || self.decode.tensorParallel % self.prefill.tensorParallel == 0
              message: must divide spec.prefill.tensorParallel or be a multiple of it, or NIXL refuses every transfer
              fieldPath: .decode.tensorParallel
            - rule: self.topology == 'Aggregated' || self.prefill.pipelineParallel == 1
              message: 'NIXL cannot move the KV cache of a pipeline: use tensorParallel and nodes, or topology: Aggregated'
              fieldPath: .prefill.pipelineParallel
            - rule: self.topology == 'Aggregated' || self.decode.pipelineParallel == 1
              message: 'NIXL cannot move the KV cache of a pipeline: use tensorParallel and nodes, or topology: Aggregated'
              fieldPath: .decode.pipelineParallel
            - rule: "!has(self.model.dtype) || !has(self.engine.args) || !self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --dtype'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--dtype clashes with spec.model.dtype: keep one of them'
              fieldPath: .engine.args
            - rule: "!has(self.model.quantization) || !has(self.engine.args) || !self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --quantization -q'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--quantization clashes with spec.model.quantization: keep one of them'
              fieldPath: .engine.args
            - rule: "!has(self.model.kvCacheDtype) || !has(self.engine.args) || !self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-cache-dtype'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--kv-cache-dtype clashes with spec.model.kvCacheDtype: keep one of them'
              fieldPath: .engine.args
            - rule: "!has(self.model.maxLength) || !has(self.engine.args) || !self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --max-model-len'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--max-model-len clashes with spec.model.maxLength: keep one of them'
              fieldPath: .engine.args
            - rule: "!has(self.model.loadFormat) || !has(self.engine.args) || !self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --load-format'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--load-format clashes with spec.model.loadFormat: keep one of them'
              fieldPath: .engine.args
            - rule: "!has(self.prefill.maxSequences) || !has(self.engine.args) || !self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --max-num-seqs'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--max-num-seqs clashes with spec.prefill.maxSequences: keep one of them'
              fieldPath: .engine.args
            - rule: "!has(self.prefill.maxSequences) || !has(self.prefill.args) || !self.prefill.args.exists(a, (a.matches(r'^-[-\\w]') && ' --max-num-seqs'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--max-num-seqs clashes with spec.prefill.maxSequences: keep one of them'
              fieldPath: .prefill.args
            - rule: "!has(self.prefill.maxBatchedTokens) || !has(self.engine.args) || !self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --max-num-batched-tokens'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--max-num-batched-tokens clashes with spec.prefill.maxBatchedTokens: keep one of them'
              fieldPath: .engine.args
            - rule: "!has(self.prefill.maxBatchedTokens) || !has(self.prefill.args) || !self.prefill.args.exists(a, (a.matches(r'^-[-\\w]') && ' --max-num-batched-tokens'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--max-num-batched-tokens clashes with spec.prefill.maxBatchedTokens: keep one of them'
              fieldPath: .prefill.args
            - rule: "!has(self.prefill.gpuMemoryFraction) || !has(self.engine.args) || !self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --gpu-memory-utilization --device-memory-utilization'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--gpu-memory-utilization clashes with spec.prefill.gpuMemoryFraction: keep one of them'
              fieldPath: .engine.args
            - rule: "!has(self.prefill.gpuMemoryFraction) || !has(self.prefill.args) || !self.prefill.args.exists(a, (a.matches(r'^-[-\\w]') && ' --gpu-memory-utilization --device-memory-utilization'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--gpu-memory-utilization clashes with spec.prefill.gpuMemoryFraction: keep one of them'
              fieldPath: .prefill.args
            - rule: "!has(self.decode.maxSequences) || !has(self.engine.args) || !self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --max-num-seqs'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--max-num-seqs clashes with spec.decode.maxSequences: keep one of them'
              fieldPath: .engine.args
            - rule: "!has(self.decode.maxSequences) || !has(self.decode.args) || !self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --max-num-seqs'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--max-num-seqs clashes with spec.decode.maxSequences: keep one of them'
              fieldPath: .decode.args
            - rule: "!has(self.decode.maxBatchedTokens) || !has(self.engine.args) || !self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --max-num-batched-tokens'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--max-num-batched-tokens clashes with spec.decode.maxBatchedTokens: keep one of them'
              fieldPath: .engine.args
            - rule: "!has(self.decode.maxBatchedTokens) || !has(self.decode.args) || !self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --max-num-batched-tokens'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--max-num-batched-tokens clashes with spec.decode.maxBatchedTokens: keep one of them'
              fieldPath: .decode.args
            - rule: "!has(self.decode.gpuMemoryFraction) || !has(self.engine.args) || !self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --gpu-memory-utilization --device-memory-utilization'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--gpu-memory-utilization clashes with spec.decode.gpuMemoryFraction: keep one of them'
              fieldPath: .engine.args
            - rule: "!has(self.decode.gpuMemoryFraction) || !has(self.decode.args) || !self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --gpu-memory-utilization --device-memory-utilization'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--gpu-memory-utilization clashes with spec.decode.gpuMemoryFraction: keep one of them'
              fieldPath: .decode.args
            - rule: "!has(self.autoscaling) || !has(self.autoscaling.prefill.maxReplicas) || (self.topology == 'Aggregated' ? 0 : self.autoscaling.prefill.minReplicas) <= self.autoscaling.prefill.maxReplicas"
              message: is below the role's minReplicas
              fieldPath: .autoscaling.prefill.maxReplicas
            - rule: "!has(self.autoscaling) || !has(self.autoscaling.decode.maxReplicas) || (self.router.mode == 'Sidecar' && self.autoscaling.decode.minReplicas < 2 ? 2 : self.autoscaling.decode.minReplicas) <= self.autoscaling.decode.maxReplicas"
              message: is below the role's minReplicas, which is at least 2 in Sidecar mode
              fieldPath: .autoscaling.decode.maxReplicas
            - rule: "!has(self.autoscaling) || self.autoscaling.minReplicas <= self.autoscaling.maxReplicas && (self.topology == 'Aggregated' ? 0 : self.autoscaling.prefill.minReplicas) + (self.router.mode == 'Sidecar' && self.autoscaling.decode.minReplicas < 2 ? 2 : self.autoscaling.decode.minReplicas) <= self.autoscaling.maxReplicas"
              message: is below minReplicas, or below the roles' minimums together (one each, and two decode engines for Sidecar)
              fieldPath: .autoscaling.maxReplicas
            - rule: "!has(self.autoscaling) || !has(self.autoscaling.decode.maxReplicas) || self.autoscaling.minReplicas <= self.autoscaling.decode.maxReplicas + (self.topology == 'Aggregated' ? 0 : has(self.autoscaling.prefill.maxReplicas) ? self.autoscaling.prefill.maxReplicas : self.autoscaling.minReplicas)"
              message: is above the roles' maxReplicas together
              fieldPath: .autoscaling.minReplicas
            - rule: "!has(self.autoscaling) || !has(self.autoscaling.gpuBudget) || (self.topology == 'Aggregated' ? 0 : self.autoscaling.prefill.minReplicas) * self.prefill.tensorParallel * self.prefill.pipelineParallel * self.prefill.dataParallel + (self.router.mode == 'Sidecar' && self.autoscaling.decode.minReplicas < 2 ? 2 : self.autoscaling.decode.minReplicas) * self.decode.tensorParallel * self.decode.pipelineParallel * self.decode.dataParallel <= self.autoscaling.gpuBudget"
              message: is below the GPUs that the fewest engines allowed would hold
              fieldPath: .autoscaling.gpuBudget
            - rule: "!has(self.autoscaling) || self.router.mode != 'Sidecar' || self.autoscaling.minReplicas > 0"
              message: 'cannot be 0 in Sidecar mode: the routers live in the decode pods, so nothing would be left to wake the pool'
              fieldPath: .autoscaling.minReplicas
            - rule: '!has(self.autoscaling) || self.autoscaling.recommendOnly || !has(oldSelf.autoscaling) || oldSelf.autoscaling.recommendOnly || !has(self.replicas) || has(oldSelf.replicas) && self.replicas == oldSelf.replicas'
              message: "spec.autoscaling sets this pool's size: remove it, or set recommendOnly, to use kubectl scale, an HPA or KEDA"
              fieldPath: .replicas
            - rule: "!(has(self.engine.args) && self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-transfer-config'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))) || self.topology == 'Aggregated' && !(has(self.engine.kvOffload) || (has(self.engine.args) && self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-offloading-size --kv-offloading-backend'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)) || has(self.decode.args) && self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-offloading-size --kv-offloading-backend'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))))"
              message: "--kv-transfer-config would replace Baton's connector, so it needs topology: Aggregated and no KV offload. NIXL's settings belong in spec.engine.transfer"
              fieldPath: .engine.args
            - rule: "!(has(self.prefill.args) && self.prefill.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-transfer-config'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))) || self.topology == 'Aggregated' && !(has(self.engine.kvOffload) || (has(self.engine.args) && self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-offloading-size --kv-offloading-backend'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)) || has(self.decode.args) && self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-offloading-size --kv-offloading-backend'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))))"
              message: "--kv-transfer-config would replace Baton's connector, so it needs topology: Aggregated and no KV offload. NIXL's settings belong in spec.engine.transfer"
              fieldPath: .prefill.args
            - rule: "!(has(self.decode.args) && self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-transfer-config'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))) || self.topology == 'Aggregated' && !(has(self.engine.kvOffload) || (has(self.engine.args) && self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-offloading-size --kv-offloading-backend'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)) || has(self.decode.args) && self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-offloading-size --kv-offloading-backend'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))))"
              message: "--kv-transfer-config would replace Baton's connector, so it needs topology: Aggregated and no KV offload. NIXL's settings belong in spec.engine.transfer"
              fieldPath: .decode.args
            - rule: "!has(self.engine.env) || !self.engine.env.exists(v, v.name == 'PYTORCH_CUDA_ALLOC_CONF' && has(v.value) && v.value.contains('expandable_segments:True')) || has(self.engine.args) && '--enable-cumem-allocator' in self.engine.args || self.topology == 'Aggregated' && !has(self.engine.kvOffload) && !(has(self.engine.args) && self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-transfer-config'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)) || has(self.decode.args) && self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-transfer-config'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)))"
              message: 'expandable_segments:True moves memory that a KV connector has registered: remove it, or add --enable-cumem-allocator to spec.engine.args'
              fieldPath: .engine.env
            - rule: "!has(self.prefill.env) || !self.prefill.env.exists(v, v.name == 'PYTORCH_CUDA_ALLOC_CONF' && has(v.value) && v.value.contains('expandable_segments:True')) || has(self.engine.args) && '--enable-cumem-allocator' in self.engine.args || self.topology == 'Aggregated' && !has(self.engine.kvOffload) && !(has(self.engine.args) && self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-transfer-config'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)) || has(self.decode.args) && self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-transfer-config'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)))"
              message: 'expandable_segments:True moves memory that a KV connector has registered: remove it, or add --enable-cumem-allocator to spec.engine.args'
              fieldPath: .prefill.env
            - rule: "!has(self.decode.env) || !self.decode.env.exists(v, v.name == 'PYTORCH_CUDA_ALLOC_CONF' && has(v.value) && v.value.contains('expandable_segments:True')) || has(self.engine.args) && '--enable-cumem-allocator' in self.engine.args || self.topology == 'Aggregated' && !has(self.engine.kvOffload) && !(has(self.engine.args) && self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-transfer-config'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)) || has(self.decode.args) && self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-transfer-config'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)))"
              message: 'expandable_segments:True moves memory that a KV connector has registered: remove it, or add --enable-cumem-allocator to spec.engine.args'
              fieldPath: .decode.env
            - rule: "!has(self.engine.kvOffload) || !has(self.engine.args) || !self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-offloading-size --kv-offloading-backend'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--kv-offloading-size clashes with spec.engine.kvOffload: keep one of them'
              fieldPath: .engine.args
            - rule: "!has(self.engine.kvOffload) || !has(self.prefill.args) || !self.prefill.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-offloading-size --kv-offloading-backend'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--kv-offloading-size clashes with spec.engine.kvOffload: keep one of them'
              fieldPath: .prefill.args
            - rule: "!has(self.engine.kvOffload) || !has(self.decode.args) || !self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-offloading-size --kv-offloading-backend'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0))"
              message: '--kv-offloading-size clashes with spec.engine.kvOffload: keep one of them'
              fieldPath: .decode.args
            - rule: '!self.engine.restricted || !has(self.model.weights) || !has(self.model.weights.hostPath)'
              message: 'Pod Security forbids this where spec.engine.restricted is needed: use claimName'
              fieldPath: .model.weights.hostPath
            - rule: '!self.engine.restricted || !has(self.model.cache) || !has(self.model.cache.hostPath)'
              message: 'Pod Security forbids this where spec.engine.restricted is needed: use claimName'
              fieldPath: .model.cache.hostPath
            - rule: "!(self.model.updatable && has(self.engine.args) && self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-transfer-config --kv-offloading-backend'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)))"
              message: 'an update could not clear the cache of a connector of your own: use spec.engine.kvOffload instead'
              fieldPath: .engine.args
            - rule: "!(self.model.updatable && has(self.model.adapters) && size(self.model.adapters) > 0 && has(self.engine.args) && self.engine.args.exists(a, (a.matches(r'^-[-\\w]') && ' --no-enable-lora'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)))"
              message: --no-enable-lora leaves the engines unable to load spec.model.adapters
              fieldPath: .engine.args
            - rule: "!(self.model.updatable && has(self.prefill.args) && self.prefill.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-transfer-config --kv-offloading-backend'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)))"
              message: 'an update could not clear the cache of a connector of your own: use spec.engine.kvOffload instead'
              fieldPath: .prefill.args
            - rule: "!(self.model.updatable && has(self.model.adapters) && size(self.model.adapters) > 0 && has(self.prefill.args) && self.prefill.args.exists(a, (a.matches(r'^-[-\\w]') && ' --no-enable-lora'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)))"
              message: --no-enable-lora leaves the engines unable to load spec.model.adapters
              fieldPath: .prefill.args
            - rule: "!(self.model.updatable && has(self.decode.args) && self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --kv-transfer-config --kv-offloading-backend'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)))"
              message: 'an update could not clear the cache of a connector of your own: use spec.engine.kvOffload instead'
              fieldPath: .decode.args
            - rule: "!(self.model.updatable && has(self.model.adapters) && size(self.model.adapters) > 0 && has(self.decode.args) && self.decode.args.exists(a, (a.matches(r'^-[-\\w]') && ' --no-enable-lora'.indexOf(' ' + a.find(r'^-[nqr]|^-[-\\w]+').replace('_', '-')) >= 0)))"
              message: --no-enable-lora leaves the engines unable to load spec.model.adapters
              fieldPath: .decode.args
          status:
            properties:
              observedGeneration:
                type: integer
                description: The generation of the spec that this status describes.
              conditions:
                description: Whether the pool serves, whether it is changing, and what is wrong with it.
                items:
                  properties:
                    type:
                      description: Ready, Progressing, Degraded, Autoscaling or WeightsLoaded.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation of the spec that the condition describes.
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              reason:
                type: string
                description: The reason of the condition that matters most now, as `kubectl get` shows it.
              url:
                type: string
                description: The pool's address inside the cluster.
              revision:
                type: string
                description: The revision that the spec describes. Engines exchange KV caches only within one revision.
              replicas:
                description: The engines that exist, in both roles.
                type: integer
              selector:
                type: string
                description: The label selector of the engine pods, for the scale subresource.
              prefill:
                properties:
                  replicas:
                    description: The engines that the role should have.
                    type: integer
                  readyReplicas:
                    description: The engines that can serve.
                    type: integer
                  updatedReplicas:
                    description: The engines that run the present spec.
                    type: integer
                  ready:
                    description: Ready and wanted engines, as `kubectl get` shows them.
                    type: string
                type: object
                description: The prefill engines.
              decode:
                properties:
                  replicas:
                    description: The engines that the role should have.
                    type: integer
                  readyReplicas:
                    description: The engines that can serve.
                    type: integer
                  updatedReplicas:
                    description: The engines that run the present spec.
                    type: integer
                  ready:
                    description: Ready and wanted engines, as `kubectl get` shows them.
                    type: string
                type: object
                description: The decode engines.
              defaultEngineImage:
                type: object
                description: By device, the image used while `spec.engine.image` is unset. A pool keeps it when Baton is upgraded.
                additionalProperties:
                  type: string
              provenTemplates:
                type: object
                description: By role, the pod template with which the pool began or its last rollout ended. Any other is still on trial.
                additionalProperties:
                  type: string
              autoscaling:
                properties:
                  inEffect:
                    description: False when the targets are only recommendations.
                    type: boolean
                  prefill:
                    properties:
                      target:
                        description: The engines that the role should have now.
                        type: integer
                      wanted:
                        description: The engines that the present load calls for, before the scale-down window and the pool's limits.
                        type: integer
                      holds:
                        description: The scale-down window. It is kept here so that it outlives the operator's process.
                        items:
                          properties:
                            replicas:
                              description: A number of engines that was wanted a short while ago.
                              type: integer
                            until:
                              description: The role does not shrink below that number before this time.
                              format: date-time
                              type: string
                          required:
                          - replicas
                          - until
                          type: object
                        type: array
                      startupSeconds:
                        type: integer
                        description: How long the latest engine of this role took to become ready.
                    type: object
                    description: The size of the prefill role.
                  decode:
                    properties:
                      target:
                        description: The engines that the role should have now.
                        type: integer
                      wanted:
                        description: The engines that the present load calls for, before the scale-down window and the pool's limits.
                        type: integer
                      holds:
                        description: The scale-down window. It is kept here so that it outlives the operator's process.
                        items:
                          properties:
                            replicas:
                              description: A number of engines that was wanted a short while ago.
                              type: integer
                            until:
                              description: The role does not shrink below that number before this time.
                              format: date-time
                              type: string
                          required:
                          - replicas
                          - until
                          type: object
                        type: array
                      startupSeconds:
                        type: integer
                        description: How long the latest engine of this role took to become ready.
                    type: object
                    description: The size of the decode role.
                  decisions:
                    description: The latest decisions, newest first.
                    items:
                      properties:
                        time:
                          description: When it was made.
                          format: date-time
                          type: string
                        message:
                          description: What changed and why.
                          type: string
                      required:
                      - time
                      - message
                      type: object
                    type: array
                type: object
                description: The autoscaler's targets and latest decisions.
              weights:
                properties:
                  version:
                    type: string
                    description: The last version that every engine had. It is `default` for the model's own weights.
                  updatedReplicas:
                    description: The engines that serve with the checkpoint and adapters of the spec.
                    type: integer
                  lastGood:
                    properties:
                      checkpoint:
                        properties:
                          path:
                            description: A directory that the engines can read, with all the model's weights. Each version needs its own.
                            maxLength: 1024
                            pattern: ^/
                            type: string
                          version:
                            description: The name of these weights, such as `"40"`. Replies carry it in `x-baton-weights-version`.
                            maxLength: 128
                            pattern: ^[A-Za-z0-9][-._:+A-Za-z0-9]*$
                            type: string
                        required:
                        - path
                        - version
                        type: object
                        description: The checkpoint, unless the weights are the model's own.
                      adapters:
                        description: The adapters, by name.
                        items:
                          properties:
                            name:
                              description: What clients put in `model` to use this adapter.
                              maxLength: 128
                              pattern: ^[^-=,\s][^=,\s]*$
                              type: string
                            path:
                              description: A Hugging Face repository, or a directory that the engines can read.
                              maxLength: 1024
                              pattern: ^[^,]+$
                              type: string
                          required:
                          - name
                          - path
                          type: object
                        type: array
                    type: object
                    description: What the pool goes back to if an update fails.
                  model:
                    type: string
                    description: A hash of the model that `lastGood` belongs to.
                  generation:
                    type: integer
                    description: The generation of the spec that `failure` and `crashes` are about.
                  failure:
                    type: string
                    description: Why the update was given up. Any change to the spec tries it again.
                  crashes:
                    description: The engines that were started again after dying with the new weights, before any had generated with them.
                    items:
                      type: string
                    type: array
                type: object
                description: The weights of an updatable pool, and how far an update has come.
            type: object
            description: What the operator last saw.
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 44
          message: may have at most 44 characters, to leave room for the names of its pods
          fieldPath: .metadata.name
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: names a Service, so it must be lower-case letters, digits and inner dashes, and start with a letter
          fieldPath: .metadata.name
        - rule: "!has(self.spec.endpoint) || !(self.spec.endpoint.name in [self.metadata.name + '', self.metadata.name + '-engines', self.metadata.name + '-routers'])"
          message: "must differ from the names of the pool's own Services: NAME, NAME-engines and NAME-routers"
          fieldPath: .spec.endpoint.name
{{- end }}
