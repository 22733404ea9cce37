{{- if .Values.identity.certManager }}
{{- $name := include "kvferry.name" . }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: {{ $name }}-self-signed}
spec: {selfSigned: {}}
---
# Whatever an agent's authority signs is a member of the cluster, so kvferry has one of its own.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: {{ $name }}-authority}
spec:
  secretName: {{ $name }}-authority
  issuerRef: {name: {{ $name }}-self-signed}
  commonName: kvferry authority
  isCA: true
  duration: 87600h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: {{ $name }}}
spec: {ca: {secretName: {{ $name }}-authority}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: {{ $name }}-identity}
spec:
  secretName: {{ .Values.identity.secretName | quote }}
  issuerRef: {name: {{ $name }}}
  commonName: kvferry agent
  usages: [digital signature, server auth, client auth]
  duration: 2160h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
{{- end }}
