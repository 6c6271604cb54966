{{- define "kvstore.eventsSpec" }}
automountServiceAccountToken: false
tolerations: {{ toJson .Values.tolerations }}
containers:
  - name: events
    {{- include "kvstore.container" . | nindent 4 }}
    command: {{- include "kvstore.listening" (dict "listen" 7500) | nindent 6 }}
    args: {{ concat (list "events" (print "--tier=" (include "kvstore.address" .))) (.Values.events.args | default list) | toJson }}
    env: {{- include "kvstore.fieldVariable" (list "POD_IP" "status.podIP") | nindent 6 }}
    ports:
      - {name: http, containerPort: 7500}
    readinessProbe:
      httpGet: {path: /health, port: http}
      timeoutSeconds: 5
    resources:
      requests: {cpu: 250m, memory: 1Gi}
      limits: {memory: 4Gi}
{{- end }}

{{- if (.Values.events).enabled }}
{{- $labels := include "kvstore.labels" (list . "events") }}
{{- $metadata := include "kvstore.metadata" (list . "events" "-events") | nindent 2 }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata }}
spec:
  replicas: 1
  # Two at once would each hear only some of the replicas.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template: {{- include "kvstore.pod" (dict
    "root" . "component" "events" "own" .Values.events "spec" (include "kvstore.eventsSpec" .)
    "tokens" (list "token")) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- $metadata }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 7500}
{{- end }}
