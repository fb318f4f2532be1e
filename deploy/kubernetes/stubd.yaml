# stubd alone, serving the claim `models`. Apply it with service.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stubd
spec:
  selector:
    matchLabels: {app: stubd}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: stubd}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      # The preStop sleep, then --exit-timeout-secs for requests, and as long again for finalize.
      terminationGracePeriodSeconds: 75
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: stubd
          image: stubd:latest  # build the Dockerfile, push it, and name it here
          args:
            - serve
            - /models
            - --host=0.0.0.0
            - --exit-timeout-secs=30
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # stubd listens before it loads models, so a slow load needs no startup probe to cover
          # it. A model that is down makes the pod unready; only a hung proxy gets it restarted.
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # SIGTERM makes stubd refuse new clients at once, so it must wait until the pod has
            # left every load balancer.
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
            - {name: scratch, mountPath: /home/stubd, subPath: home}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: scratch
          emptyDir: {}
