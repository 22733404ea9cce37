{{- if ne .Values.serving.engine "none" }}
{{- $name := printf "%s-router" (include "kvferry.name" .) }}
{{- $labels := include "kvferry.labels" (list . "router") }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  selector: {{ $labels }}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "kvferry.pod" . | nindent 6 }}
      {{- with .Values.serving.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: {{ .Values.serving.image | quote }}
          command:
            {{- include "kvferry.routerCommand" . | nindent 12 }}
          env:
            # An engine's image asks for every GPU.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            - {name: HOME, value: /tmp}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            {{- include "kvferry.unprivileged" . | nindent 12 }}
{{- end }}
