{{- if .Values.collector.enabled }}
{{- if and (gt (int .Values.collector.replicas) 1) (not .Values.collector.envSecret) }}
{{- fail "several collectors need one store: put ROOFWATCH_STORE in collector.envSecret" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-collector
  labels: {{- include "roofwatch.labels" (list . "collector") | nindent 4 }}
spec:
  type: {{ .Values.collector.serviceType }}
  selector: {{- include "roofwatch.labels" (list . "collector") | nindent 4 }}
  ports:
    - { name: https, port: 7420, targetPort: https }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-collector
  labels: {{- include "roofwatch.labels" (list . "collector") | nindent 4 }}
spec:
  serviceName: {{ .Release.Name }}-collector
  replicas: {{ .Values.collector.replicas }}
  selector:
    matchLabels: {{- include "roofwatch.labels" (list . "collector") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "roofwatch.labels" (list . "collector") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 7420
        fsGroup: 7420
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: collector
          image: {{ include "roofwatch.image" . }}
          args: {{ concat (list "collector" "--data=/data/collector" "--listen=0.0.0.0:7420") .Values.collector.extraArgs | toJson }}
          {{- with .Values.collector.envSecret }}
          envFrom:
            - secretRef: { name: {{ quote . }} }
          {{- end }}
          # For commands that are run in the pod.
          env:
            - { name: ROOFWATCH_COLLECTOR, value: "https://127.0.0.1:7420" }
            - { name: ROOFWATCH_TOKEN_FILE, value: /data/collector/operator.token }
          ports:
            - { name: https, containerPort: 7420 }
          readinessProbe:
            httpGet: { path: /healthz, port: https, scheme: HTTPS }
            timeoutSeconds: 5
          resources: {{ toJson .Values.collector.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.collector.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote .Values.collector.storage }} }
{{- end }}
