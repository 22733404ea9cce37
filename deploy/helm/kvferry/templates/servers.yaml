{{- $serving := .Values.serving }}
{{- $sidecar := eq .Values.mode "sidecar" }}
{{- /* CUDA shares GPU memory through files in /dev/shm, and a volume there would hide the host's. */}}
{{- $ownShm := or $sidecar (not .Values.gpu.shareNamespaces) }}
{{- if ne $serving.engine "none" }}
{{- range $role := list "prefill" "decode" }}
{{- $name := printf "%s-%s" (include "kvferry.name" $) $role }}
{{- $labels := include "kvferry.labels" (list $ $role) }}
{{- $server := get $serving $role }}
---
# Gives each server a name of its own, by which the router knows it.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  clusterIP: None
  selector: {{ $labels }}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  serviceName: {{ $name }}
  replicas: {{ $server.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      {{- if $sidecar }}
      annotations: {{ include "kvferry.agentAnnotations" $ }}
      {{- end }}
    spec:
      {{- include "kvferry.pod" $ | nindent 6 }}
      {{- with $serving.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with $serving.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- if and $.Values.gpu.shareNamespaces $sidecar }}
      shareProcessNamespace: true
      {{- else if $.Values.gpu.shareNamespaces }}
      hostIPC: true
      hostPID: true
      {{- end }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
        supplementalGroups: [{{ int64 $.Values.socketGroup }}]
        {{- if $sidecar }}
        fsGroup: {{ int64 $.Values.socketGroup }}
        fsGroupChangePolicy: OnRootMismatch
        {{- end }}
      {{- if $sidecar }}
      {{- if eq $.Values.gpu.access "runtimeClass" }}
      runtimeClassName: {{ $.Values.gpu.runtimeClass | quote }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add $.Values.agent.drainSeconds 40 }}
      # The agent starts before the server, and stops after it.
      initContainers:
        - restartPolicy: Always
          {{- include "kvferry.agent" $ | nindent 10 }}
      {{- end }}
      containers:
        - name: server
          image: {{ $serving.image | quote }}
          command:
            {{- include "kvferry.serverCommand" (list $ $role) | nindent 12 }}
          env:
            - {name: KVFERRY_SOCKET, value: /run/kvferry/agent.sock}
            # The image need not know this user. PyTorch wants its name, and a place for caches.
            - {name: USER, value: server}
            - {name: HOME, value: /home/server}
            {{- range $serving.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          # Half an hour to fetch and load the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          resources: {{ merge (dict "limits" (dict "nvidia.com/gpu" $server.gpus)) ($serving.resources | default dict) | toJson }}
          securityContext:
            {{- include "kvferry.unprivileged" $ | nindent 12 }}
          volumeMounts:
            - {name: kvferry-socket, mountPath: /run/kvferry, readOnly: true}
            - {name: server-home, mountPath: /home/server}
            {{- if $ownShm }}
            - {name: kvferry-shm, mountPath: /dev/shm}
            {{- end }}
            {{- range $serving.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {{ include "kvferry.socketVolume" $ | indent 10 | trim }}
        {{- if $sidecar }}
        - {{ include "kvferry.identityVolume" $ | indent 10 | trim }}
        {{- end }}
        - {name: server-home, emptyDir: {}}
        {{- if $ownShm }}
        - {name: kvferry-shm, emptyDir: {medium: Memory}}
        {{- end }}
        {{- range $serving.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
