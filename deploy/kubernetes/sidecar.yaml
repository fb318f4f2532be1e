# stubd in Triton's pod, in place of stubd.yaml. stubd serves /models/python and takes every
# request; Triton serves /models/native, on loopback. The pod is ready while both are.
# The containers share the pod's IPC namespace, and the volume `shm` gives them one /dev/shm.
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
      securityContext:  # one user for both, since the shared regions are owner-only
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      # A sidecar container (Kubernetes 1.29): it is stopped only after stubd has drained.
      initContainers:
        - name: triton
          image: nvcr.io/nvidia/tritonserver:24.10-py3
          restartPolicy: Always
          command: [tritonserver]
          args:  # a Triton that has the flag --allow-client-shm needs it set to true
            - --model-repository=/models/native
            - --grpc-address=127.0.0.1
            - --grpc-port=9001
            - --allow-http=false
            - --metrics-port=9002
          ports:
            - {name: triton-metrics, containerPort: 9002}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}  # and nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: stubd
          image: stubd:latest  # build the Dockerfile, push it, and name it here
          args:
            - serve
            - /models/python
            - --upstream=127.0.0.1:9001
            # Any client of Triton could read these tensors. Here stubd is the only one.
            - --upstream-shm=true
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
          # Only written pages cost memory. An output of unknown size needs 4Gi free to come this way.
          emptyDir: {medium: Memory, sizeLimit: 5Gi}
        - name: scratch
          emptyDir: {}
