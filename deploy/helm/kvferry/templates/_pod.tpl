{{/* What every pod has. */}}
{{- define "kvferry.pod" -}}
automountServiceAccountToken: false
{{- /* A Service's variables could be taken for settings, as VLLM_PORT is. */}}
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The socket's folder. A restart replaces the socket, so it is never mounted by itself. */}}
{{- define "kvferry.socketVolume" -}}
name: kvferry-socket
{{- if eq .Values.mode "sidecar" }}
emptyDir: {}
{{- else }}
hostPath: {path: /run/kvferry, type: DirectoryOrCreate}
{{- end }}
{{- end }}

{{/* The mode is 0400, to which a pod's fsGroup adds reading by that group. */}}
{{- define "kvferry.identityVolume" -}}
name: kvferry-identity
secret: {secretName: {{ .Values.identity.secretName | quote }}, defaultMode: 256}
{{- end }}

{{/* The security context of a server or a router. */}}
{{- define "kvferry.unprivileged" -}}
runAsUser: {{ int64 .Values.serving.user }}
{{- /* vLLM's image supports any user, but only in this group. */}}
runAsGroup: 0
runAsNonRoot: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}
