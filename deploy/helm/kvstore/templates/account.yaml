{{- /* A stopping shard reads its StatefulSet's size, to tell a removal from a restart. */ -}}
{{- $name := include "kvstore.name" . }}
{{- $metadata := include "kvstore.metadata" (list . "shard" "") }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "kvstore.metadata" (list . "shard" "" (dict "annotations" .Values.serviceAccountAnnotations)) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [statefulsets/scale]
    resourceNames: [{{ $name }}]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- if ne (toString .Values.topologyFromNode) "false" }}
{{- /* A starting shard reads its node's zone and region. Nodes belong to no namespace. */}}
{{- $wide := set (omit (fromYaml $metadata) "namespace") "name" (print $name "." .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- toYaml $wide | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- toYaml $wide | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $wide.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
