# An authority for kvferry alone, and the agents' certificate, which cert-manager renews.
# Not run: it has not been applied to a cluster.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: kvferry-self-signed
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: kvferry-authority
spec:
  isCA: true
  commonName: kvferry authority
  duration: 87600h
  secretName: kvferry-authority
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: kvferry-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: kvferry
spec:
  ca: {secretName: kvferry-authority}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: kvferry-identity
spec:
  commonName: kvferry agent
  duration: 2160h
  secretName: kvferry-identity
  usages: [digital signature, server auth, client auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {name: kvferry}
