{{- if eq .Values.mode "node" }}
{{- $labels := include "kvferry.labels" (list . "agent") }}
{{- $access := include "kvferry.gpuAccess" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "kvferry.name" . }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations: {{ include "kvferry.agentAnnotations" . }}
    spec:
      {{- include "kvferry.pod" . | nindent 6 }}
      {{- /* The agent keeps its address across restarts, and RoCE sees the node's interfaces. */}}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- if .Values.gpu.shareNamespaces }}
      hostIPC: true
      hostPID: true
      {{- end }}
      {{- if eq $access "runtimeClass" }}
      runtimeClassName: {{ .Values.gpu.runtimeClass | quote }}
      {{- end }}
      {{- if .Values.agent.nodeSelector }}
      nodeSelector: {{ toJson .Values.agent.nodeSelector }}
      {{- else if ne $access "none" }}
      nodeSelector: {nvidia.com/gpu.present: "true"}
      {{- end }}
      {{- with .Values.agent.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.agent.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.agent.drainSeconds 10 }}
      containers:
        - {{ include "kvferry.agent" . | indent 10 | trim }}
      volumes:
        - {{ include "kvferry.socketVolume" . | indent 10 | trim }}
        - {{ include "kvferry.identityVolume" . | indent 10 | trim }}
{{- end }}
