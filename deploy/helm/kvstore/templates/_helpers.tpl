{{/* Short enough for the longest suffix, and for a StatefulSet's revision label. */}}
{{- define "kvstore.name" -}}
{{- $release := .Release.Name | replace "." "-" -}}
{{- ternary $release (print "kvstore-" $release) (hasPrefix "kvstore" $release) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "kvstore.host" -}}
{{ include "kvstore.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "kvstore.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "kvstore.secret" -}}
{{ .Values.auth.existingSecret | default (include "kvstore.name" .) }}
{{- end }}

{{- define "kvstore.ownRedis" -}}
{{ if not (or .Values.redis.url .Values.redis.existingSecret) }}true{{ end }}
{{- end }}

{{/* Takes the root and a component. These are selectors too, and a change in them restarts pods. */}}
{{- define "kvstore.labels" -}}
app.kubernetes.io/name: kvstore
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root, a component and a suffix for the name. */}}
{{- define "kvstore.metadata" -}}
name: {{ include "kvstore.name" (first .) }}{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "kvstore.labels" (initial .) | nindent 2 }}
{{- end }}

{{/* A size in whole MiB. */}}
{{- define "kvstore.mib" -}}
{{- $units := dict "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- divf (mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[A-Za-z]+$" .))) 1048576 | ceil | int64 -}}
{{- end }}

{{/* The indexes take up to 650 bytes for a block in memory, and 300 for one on disk. A backing
store's uploads and its list of segments take up to 1 GiB. */}}
{{- define "kvstore.memoryLimit" -}}
{{- $arena := include "kvstore.mib" .Values.memory -}}
{{- $disk := ternary (include "kvstore.mib" .Values.disk.size) 0 .Values.disk.enabled -}}
{{- $backing := ternary 1024 0 (hasKey .Values.env "KVSTORE_BACKING") -}}
{{- add $arena (div $arena 64) (div $disk 2048) $backing (include "kvstore.mib" .Values.extraMemory) }}Mi
{{- end }}

{{/* What every pod has. Service links would set KVSTORE_* and VLLM_* variables. */}}
{{- define "kvstore.pod" -}}
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes the root, and the values that have a nodeSelector and tolerations. */}}
{{- define "kvstore.placement" -}}
{{- if (first .).Values.hostNetwork -}}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
nodeSelector: {{- toYaml (last .).nodeSelector | nindent 2 }}
tolerations: {{- toYaml (last .).tolerations | nindent 2 }}
{{- end }}

{{- define "kvstore.confined" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes a variable's name, a secret and its key. */}}
{{- define "kvstore.secretVariable" -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ last . }}}
{{- end }}

{{/* Takes the root, whether the pod has the certificate, and its other variables, which win. */}}
{{- define "kvstore.variables" -}}
{{- $root := first . -}}
{{- $all := dict -}}
{{- if $root.Values.tls.enabled -}}
{{- $all = dict "KVSTORE_TLS_CA" "/etc/kvstore/tls/ca.crt" "KVSTORE_TLS_NAME" ($root.Values.tls.name | default (include "kvstore.host" $root)) -}}
{{- if index . 1 -}}
{{- $all = merge $all (dict "KVSTORE_TLS_CERT" "/etc/kvstore/tls/tls.crt" "KVSTORE_TLS_KEY" "/etc/kvstore/tls/tls.key") -}}
{{- end -}}
{{- end -}}
{{- range $name, $value := mergeOverwrite $all (last .) }}
- {name: {{ $name | quote }}, value: {{ $value | toString | quote }}}
{{- end }}
{{- end }}

{{/* Takes the root, and whether the pod has the certificate. */}}
{{- define "kvstore.tlsVolume" -}}
{{- $root := first . -}}
{{- if $root.Values.tls.enabled -}}
- name: tls
  secret:
    secretName: {{ $root.Values.tls.existingSecret | default (print (include "kvstore.name" $root) "-tls") | quote }}
    {{- if not (last .) }}
    items: [{key: ca.crt, path: ca.crt}]
    {{- end }}
{{- end }}
{{- end }}

{{- define "kvstore.tlsMount" -}}
{{- if .Values.tls.enabled -}}
- {name: tls, mountPath: /etc/kvstore/tls, readOnly: true}
{{- end }}
{{- end }}
