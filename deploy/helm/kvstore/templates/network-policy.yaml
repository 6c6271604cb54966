{{- /* The peers that may use the tier, and so may read prompts. */ -}}
{{- define "kvstore.clients" }}
- podSelector:
    matchLabels: {{- include "kvstore.releaseLabels" . | nindent 6 }}
{{- with .Values.networkPolicy.clients }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- /* An empty `from` would let everyone in. */}}
{{- define "kvstore.scrapers" }}
{{- with .Values.networkPolicy.scrapers }}
- from: {{- toYaml . | nindent 4 }}
  ports:
    - {port: 9400}
{{- end }}
{{- end }}

{{- /* Takes the root, a component and a suffix. The rules follow it. */}}
{{- define "kvstore.policy" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvstore.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvstore.labels" (initial .) | nindent 6 }}
  ingress:
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $clients := include "kvstore.clients" . | indent 8 }}
{{- $scrapers := include "kvstore.scrapers" . | indent 4 }}

{{- include "kvstore.policy" (list . "shard" "") }}
    - from: {{- $clients }}
      ports:
        {{- if .Values.ucx }}
        # UCX listens on ports of its own choice.
        - {port: 1024, endPort: 65535}
        {{- else }}
        - {port: 7400}
        - {port: 7401}
        {{- end }}
    {{- $scrapers }}

{{- if include "kvstore.ownRedis" . }}
{{- include "kvstore.policy" (list . "redis" "-redis") }}
    - from:
        - podSelector:
            matchLabels: {{- include "kvstore.labels" (list . "shard") | nindent 14 }}
      ports:
        - {port: 6379}
{{- end }}

{{- if (.Values.forecast).enabled }}
{{- include "kvstore.policy" (list . "forecast" "-forecast") }}
    - from: {{- $clients }}
    {{- $scrapers }}
{{- end }}

{{- /* KV events hold the tokens of prompts, and their sockets have no authentication. */}}
{{- if (.Values.bridge).enabled }}
{{- include "kvstore.policy" (list . "bridge" "-bridge") }}
    - from: {{- $clients }}
    {{- $scrapers }}
{{- end }}

{{- if (.Values.events).enabled }}
{{- include "kvstore.policy" (list . "events" "-events") }}
    - from: {{- $clients }}
{{- range $component, $_ := include "kvstore.models" . | fromYaml }}
{{- include "kvstore.policy" (list $ $component (print "-" $component)) }}
    - from: {{- $clients }}
    - ports:
        - {port: 8000}
{{- end }}
{{- end }}
{{- end }}
