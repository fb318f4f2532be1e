# A KServe runtime. An InferenceService picks it with `modelFormat: {name: stubd}`, or with
# `modelFormat: {name: triton}` and `runtime: stubd`. Its storageUri is a model repository.
# Give it `protocolVersion: v2` if it has a transformer, which must know what stubd speaks.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: stubd
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8002"
  supportedModelFormats:
    - {name: stubd, version: "1", autoSelect: true, priority: 1}
    - {name: triton, version: "2", autoSelect: false}
  # stubd speaks v2 and grpc-v2. They are not listed in `protocolVersions`, because KServe would
  # then pass this runtime over for every InferenceService that names no `protocolVersion`.
  containers:
    - name: kserve-container
      image: stubd:latest  # build the Dockerfile, push it, and name it here
      args:
        - serve
        - /mnt/models
        - --host=0.0.0.0
        - --http-port=8080
        - --grpc-port=9000
        # A runtime cannot set the pod's grace period, which is 30 s unless the service raises it.
        - --exit-timeout-secs=10
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
      # For KServe's Standard mode. Under Knative, remove it: Knative drains with its own hook.
      lifecycle:
        preStop:
          exec: {command: [sleep, "8"]}
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
