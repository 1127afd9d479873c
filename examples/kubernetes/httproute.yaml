# Serves the pool `qwen` through a Gateway named `public`. Set spec.router.apiKeysSecret on the pool first.
# The Gateway API has no field for body size: if your gateway buffers requests, raise its limit to 128 MiB.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: qwen
spec:
  parentRefs: [{name: public}]
  hostnames: [qwen.example.com]
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      # This covers the whole reply, which may take 30 minutes after its wait in the queue. Envoy's default is 15 s,
      # and its idle timeout for streams, 5 minutes, is a setting of the gateway that needs raising too.
      timeouts: {request: 1h}
      backendRefs: [{name: qwen, port: 8000}]
