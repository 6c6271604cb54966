{{- /* Takes the root, and the flag for each role of replicas. */ -}}
{{- define "kvstore.routerSpec" }}
{{- $root := first . }}
{{- $name := include "kvstore.name" $root }}
serviceAccountName: {{ $name }}-router
# The router gives responses in progress 25 s to finish.
terminationGracePeriodSeconds: 35
tolerations: {{ toJson $root.Values.tolerations }}
topologySpreadConstraints: {{- include "kvstore.spread" (list $root "router") | indent 2 }}
containers:
  - name: router
    {{- include "kvstore.container" $root | nindent 4 }}
    command: {{- include "kvstore.listening" (dict "listen" 8000) | nindent 6 }}
    args:
      - route
      - --tier={{ include "kvstore.address" $root }}
      {{- range $role, $flag := last . }}
      - --{{ $flag }}=kubernetes://{{ $root.Release.Namespace }}/{{ $name }}-{{ $role }}:8000
      {{- end }}
      {{- range $root.Values.router.args }}
      - {{ toJson . }}
      {{- end }}
    env: {{- include "kvstore.fieldVariable" (list "POD_IP" "status.podIP") | nindent 6 }}
    ports:
      - {name: http, containerPort: 8000}
    # A router that has found no replica takes no traffic, and a restart would not help it.
    readinessProbe:
      httpGet: {path: /health, port: http}
      periodSeconds: 2
      timeoutSeconds: 5
    livenessProbe:
      httpGet: {path: /metrics, port: http}
      timeoutSeconds: 10
      failureThreshold: 6
    # Requests still arrive until the Service has heard that the pod is going.
    lifecycle:
      preStop:
        exec: {command: [sleep, "5"]}
    # It holds up to 512 MiB of request bodies.
    resources:
      requests: {cpu: 500m, memory: 512Mi}
      limits: {memory: 2Gi}
{{- end }}

{{- if (.Values.router).enabled }}
{{- $router := .Values.router }}
{{- $name := print (include "kvstore.name" .) "-router" }}
{{- $labels := include "kvstore.labels" (list . "router") }}
{{- $metadata := include "kvstore.metadata" (list . "router" "-router") | nindent 2 }}
{{- /* The router's flag for each role that replicas have. Adding a model changes none of these. */}}
{{- $flags := dict "replicas" "discover" }}
{{- range include "kvstore.models" . | fromYaml }}
{{- if .prefill }}{{ $_ := set $flags "prefill" "discover-prefill" }}{{ end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata }}
spec:
  replicas: {{ dig "replicas" 2 $router | int }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template: {{- include "kvstore.pod" (dict
    "root" . "component" "router" "own" $router "spec" (include "kvstore.routerSpec" (list . $flags))
    "tokens" (list "token")) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvstore.metadata" (list . "router" "-router" (dict "annotations" (($router.service).annotations | default dict))) | nindent 2 }}
spec:
  type: {{ ($router.service).type | default "ClusterIP" }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8000}
{{- range $role, $_ := $flags }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvstore.metadata" (list $ $role (print "-" $role)) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "kvstore.releaseLabels" $ | nindent 4 }}
    kvstore/role: {{ $role }}
  # The router dials each replica by its address, which a mesh secures only as plain TCP.
  ports:
    - {name: http, port: 8000, appProtocol: tcp}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- $metadata }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
