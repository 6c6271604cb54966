{{- define "kvstore.forecastSpec" }}
automountServiceAccountToken: false
tolerations: {{ toJson .Values.tolerations }}
containers:
  - name: forecast
    {{- include "kvstore.container" . | nindent 4 }}
    command: {{- include "kvstore.listening" (dict "metrics" 9400) | nindent 6 }}
    args: {{ concat (list "forecast" (include "kvstore.address" .)) (.Values.forecast.args | default list) | toJson }}
    env: {{- include "kvstore.fieldVariable" (list "POD_IP" "status.podIP") | nindent 6 }}
    ports:
      - {name: metrics, containerPort: 9400}
    readinessProbe:
      httpGet: {path: /metrics, port: metrics}
      timeoutSeconds: 5
    resources:
      requests: {cpu: 100m, memory: 512Mi}
      limits: {memory: 2Gi}
{{- end }}

{{- if (.Values.forecast).enabled }}
{{- $labels := include "kvstore.labels" (list . "forecast") }}
{{- $metadata := include "kvstore.metadata" (list . "forecast" "-forecast") | nindent 2 }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template: {{- include "kvstore.pod" (dict
    "root" . "component" "forecast" "own" .Values.forecast "spec" (include "kvstore.forecastSpec" .)
    "tokens" (list "admin-token")) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- $metadata }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: metrics, port: 9400}
{{- end }}
