# Two servers behind one Service. docs/guides/deploying.md says how to apply this.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvtide
spec:
  serviceName: kvtide
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: kvtide}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvtide}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 35  # requests get 20 s, and the tiers 8 s
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each start changes every file of the tier, and the weights are read again for their digest.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kvtide
          image: registry.example.com/kvtide:0.1.0
          env:
            - {name: KVTIDE_MODEL, value: HuggingFaceTB/SmolLM2-360M-Instruct}
            - {name: KVTIDE_KV_TIER, value: "/cache/kv?size=20GiB"}
            - name: KVTIDE_API_KEY
              valueFrom:
                secretKeyRef: {name: kvtide, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:  # the threads and the pool are sized from these
            limits: {cpu: "4", memory: 8Gi}
          startupProbe:  # half an hour, since the first start downloads the model
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /models, subPath: models}
            - {name: data, mountPath: /cache, subPath: cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 40Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvtide
spec:
  selector: {app.kubernetes.io/name: kvtide}
  sessionAffinity: ClientIP  # a client's next turn finds its cache
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvtide
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: kvtide}
