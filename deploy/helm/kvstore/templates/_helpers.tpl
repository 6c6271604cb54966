{{/* Names, labels and sizes.

`helm upgrade --reuse-values` brings the defaults of the earlier chart, so a template must not count
on any value that release 0.1.0 lacks. */}}

{{/* Short enough for the longest suffix, and for a StatefulSet's revision label. */}}
{{- define "kvstore.name" -}}
{{- $chart := .Values.nameOverride | default "kvstore" -}}
{{- $release := .Release.Name | replace "." "-" -}}
{{- $name := ternary $release (print $chart "-" $release) (hasPrefix $chart $release) -}}
{{- .Values.fullnameOverride | default $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "kvstore.host" -}}
{{ include "kvstore.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "kvstore.address" -}}
{{ include "kvstore.host" . }}:7400
{{- end }}

{{- define "kvstore.secret" -}}
{{ .Values.auth.existingSecret | default (include "kvstore.name" .) }}
{{- end }}

{{- define "kvstore.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (print (include "kvstore.name" .) "-tls") }}
{{- end }}

{{- define "kvstore.tlsName" -}}
{{ .Values.tls.name | default (include "kvstore.host" .) }}
{{- end }}

{{- define "kvstore.ownRedis" -}}
{{ if not (or .Values.redis.url .Values.redis.existingSecret) }}true{{ end }}
{{- end }}

{{/* Takes the root and a component. These are selectors too, and a change in them restarts pods. */}}
{{- define "kvstore.labels" -}}
app.kubernetes.io/name: {{ (first .).Values.nameOverride | default "kvstore" | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The labels that all pods of the release have. */}}
{{- define "kvstore.releaseLabels" -}}
{{ omit (include "kvstore.labels" (list . "any") | fromYaml) "app.kubernetes.io/component" | toYaml }}
{{- end }}

{{/* Takes the root, a component, a suffix for the name, and any further metadata. */}}
{{- define "kvstore.metadata" -}}
{{- $root := first . -}}
{{- $metadata := dict
  "name" (print (include "kvstore.name" $root) (index . 2))
  "namespace" $root.Release.Namespace
  "labels" (merge (include "kvstore.labels" (slice . 0 2) | fromYaml) ($root.Values.commonLabels | default dict))
  "annotations" (deepCopy ($root.Values.commonAnnotations | default dict)) -}}
{{- range slice . 3 -}}
{{- $metadata = mergeOverwrite $metadata (deepCopy .) -}}
{{- end -}}
{{- toYaml (ternary (omit $metadata "annotations") $metadata (empty $metadata.annotations)) -}}
{{- end }}

{{/* A size in whole MiB. */}}
{{- define "kvstore.mib" -}}
{{- $units := dict "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- divf (mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[A-Za-z]+$" .))) 1048576 | ceil | int64 -}}
{{- end }}

{{- define "kvstore.drives" -}}
{{ ternary (.Values.disk.drives | default 1 | int) 0 .Values.disk.enabled }}
{{- end }}

{{/* The indexes take up to 650 bytes for a block in memory, and 300 for one on disk. A backing
store's uploads and its list of segments take up to 1 GiB. */}}
{{- define "kvstore.memoryLimit" -}}
{{- $arena := include "kvstore.mib" .Values.memory -}}
{{- $disk := mul (include "kvstore.mib" .Values.disk.size) (include "kvstore.drives" .) -}}
{{- $backing := ternary 1024 0 (or (hasKey .Values.env "KVSTORE_BACKING") (not (empty (.Values.sharedFolder).volume))) -}}
{{- add $arena (div $arena 64) (div $disk 2048) $backing (include "kvstore.mib" .Values.extraMemory) }}Mi
{{- end }}

{{/* The values of each group of vLLM replicas, by its component. */}}
{{- define "kvstore.models" -}}
{{- $all := dict -}}
{{- if .Values.vllm.enabled -}}
{{- $_ := set $all "vllm" .Values.vllm -}}
{{- end -}}
{{- range $name, $own := .Values.models -}}
{{- if dig "enabled" true $own -}}
{{- /* A volume has one source, so that is replaced and not merged. */ -}}
{{- $inherited := omit $.Values.vllm "model" "servedName" (ternary "weights" "" (hasKey $own "weights")) -}}
{{- $_ := set $all (print "vllm-" $name) (mergeOverwrite (deepCopy $inherited) $own) -}}
{{- end -}}
{{- end -}}
{{- toYaml $all -}}
{{- end }}
