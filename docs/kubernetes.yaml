# Two relays, and the job that installs the schema. Set the image and the sink, then:
#
#   kubectl create secret generic outbox-relay --from-file=database-url=relay-url.txt
#   kubectl create secret generic outbox-migrate --from-file=database-url=owner-url.txt
#   kubectl apply -f kubernetes.yaml
#
# A relay exits while the schema is missing, so its pods restart until the job is done.
apiVersion: batch/v1
kind: Job
metadata:
  name: outbox-migrate
spec:
  # A Job is immutable, so it must be deleted before the next version's is applied.
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: OnFailure
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: migrate
          image: registry.example.com/outbox-relay:0.2.0
          args: [migrate, --writer, shop, --relay, relay]
          env:
            - { name: OUTBOX_DATABASE_URL, value: "file:/secrets/database-url" }
          volumeMounts:
            - { name: secrets, mountPath: /secrets, readOnly: true }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - name: secrets
          secret: { secretName: outbox-migrate, defaultMode: 288 } # 0440
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outbox-relay
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: outbox-relay }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: outbox-relay }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      # A Service named outbox-kafka would set OUTBOX_KAFKA_PORT, which the relay parses as a Kafka property.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: outbox-relay }
      containers:
        - name: relay
          image: registry.example.com/outbox-relay:0.2.0
          args: [run]
          env:
            - { name: OUTBOX_DATABASE_URL, value: "file:/secrets/database-url" }
            - { name: OUTBOX_SINK, value: "kafka://kafka:9092" }
            - { name: OUTBOX_HTTP, value: "0.0.0.0:9464" }
            - { name: OUTBOX_LOG_FORMAT, value: json }
          ports:
            - { name: http, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 3
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests: { cpu: 250m, memory: 128Mi }
            limits: { memory: 512Mi }
          volumeMounts:
            - { name: secrets, mountPath: /secrets, readOnly: true }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - name: secrets
          secret: { secretName: outbox-relay, defaultMode: 288 } # 0440
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outbox-relay
spec:
  maxUnavailable: 1
  # No relay is ready while the broker is down, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: outbox-relay }
