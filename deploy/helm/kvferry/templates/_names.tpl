{{/* It starts with a letter, as a Service's must, and leaves room for what a StatefulSet appends. */}}
{{- define "kvferry.name" -}}
{{- $name := printf "kvferry-%s" .Release.Name }}
{{- if hasPrefix "kvferry" .Release.Name }}{{ $name = .Release.Name }}{{ end }}
{{- if or (gt (len $name) 44) (contains "." $name) }}
{{- $name = printf "%s-%s" ($name | replace "." "-" | trunc 35) (sha256sum $name | trunc 8) }}
{{- end }}
{{- $name }}
{{- end }}

{{/* Takes the root and a component's name. */}}
{{- define "kvferry.labels" -}}
{app.kubernetes.io/name: kvferry, app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}, app.kubernetes.io/component: {{ last . }}}
{{- end }}
