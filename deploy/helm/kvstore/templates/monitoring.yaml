{{- $selected := dict "labels" .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
{{- $ports := dict "shard" "metrics" }}
{{- range $component, $port := dict "router" "http" "bridge" "metrics" "forecast" "metrics" }}
{{- if (get $.Values $component | default dict).enabled }}{{ $_ := set $ports $component $port }}{{ end }}
{{- end }}
{{- /* Only its own metrics show that a replica is not sharing. */}}
{{- range $component, $_ := include "kvstore.models" . | fromYaml }}
{{- $_ := set $ports $component "http" }}
{{- end }}
{{- range $component, $port := $ports }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "kvstore.metadata" (list $ $component (ternary "" (print "-" $component) (eq $component "shard")) $selected) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvstore.labels" (list $ $component) | nindent 6 }}
  endpoints:
    - {port: {{ $port }}, interval: 15s}
{{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
{{- /* The operator names a job after its service. */}}
{{- $ours := printf "job=%q, namespace=%q" (include "kvstore.name" .) .Release.Namespace }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "kvstore.metadata" (list . "shard" "" $selected) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace "job=\"kvstore\"" $ours | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvstore.metadata" (list . "shard" "-dashboard" (dict "labels" (dict "grafana_dashboard" "1"))) | nindent 2 }}
data:
  kvstore.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
