# A server and its workers, training /app/train.py from the image that the Dockerfile builds.
# Name your own copy of that image in both Jobs. Then, to fill in a token and start:
#
#   sed "s/token: ''/token: '$(openssl rand -hex 16)'/" deploy/kubernetes.yaml | kubectl create -f -
---
apiVersion: v1
kind: Secret
metadata:
  name: paramserver
stringData:
  # While this is empty, no worker can join.
  token: ''
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: paramserver
spec:
  accessModes: [ReadWriteOnce]
  resources:
    # Three checkpoints, each of the weights and the optimizer's state.
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: paramserver
spec:
  selector: {app: paramserver, role: server}
  ports:
    - {port: 5555, targetPort: 5555}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: paramserver-server
spec:
  backoffLimit: 3
  # An eviction is no failure of the script: the next pod resumes from the volume.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      labels: {app: paramserver, role: server}
    spec:
      restartPolicy: Never
      # On SIGTERM the server writes a checkpoint.
      terminationGracePeriodSeconds: 120
      containers:
        - name: server
          image: paramserver
          imagePullPolicy: IfNotPresent
          command: [paramserver, server, --run-dir, run, /app/train.py]
          # So that what the script saves outlives the pod.
          workingDir: /volume
          env:
            - name: PARAMSERVER_TOKEN
              valueFrom:
                secretKeyRef: {name: paramserver, key: token}
          ports:
            - containerPort: 5555
          resources:
            requests: {cpu: "2", memory: 2Gi}
          volumeMounts:
            - {name: volume, mountPath: /volume}
      volumes:
        - name: volume
          persistentVolumeClaim: {claimName: paramserver}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: paramserver-workers
spec:
  # With no `completions`, this may be changed at any time, and the Job ends with the run.
  parallelism: 2
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      labels: {app: paramserver, role: worker}
    spec:
      restartPolicy: Never
      containers:
        - name: worker
          image: paramserver
          imagePullPolicy: IfNotPresent
          command: [paramserver, worker, --server, paramserver, --threads, "2", /app/train.py]
          env:
            - name: PARAMSERVER_TOKEN
              valueFrom:
                secretKeyRef: {name: paramserver, key: token}
          resources:
            requests: {cpu: "2", memory: 2Gi}
