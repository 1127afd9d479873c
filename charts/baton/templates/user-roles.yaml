{{- /* Whoever may see or create a namespace's pods through the built-in roles may do the same with its pools. */}}
{{- if .Values.crd.install }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: baton.dev:{{ $role }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [baton.dev]
    resources: [inferencepools, inferencepools/scale]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
