# Serves the pool `qwen` through ingress-nginx, whose defaults would cut long replies and refuse long prompts.
# Set spec.router.apiKeysSecret on the pool before you expose it.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: qwen
  annotations:
    # The router's own limit.
    nginx.ingress.kubernetes.io/proxy-body-size: 128m
    # A reply that is not streamed may be silent for 30 minutes, after its wait in the queue.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
spec:
  ingressClassName: nginx
  tls:
    - hosts: [qwen.example.com]
      secretName: qwen-tls
  rules:
    - host: qwen.example.com
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: qwen, port: {number: 8000}}
