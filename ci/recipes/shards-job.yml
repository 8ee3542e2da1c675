# Sends one load from four pods. The volume holds the workload and its files, and gets the shards.
#   IMAGE=... START=$(date -d +3min +%s) envsubst <shards-job.yml | kubectl create -f -
# Then, wherever the volume is mounted: stormgauge merge START/* --out reports/whole
apiVersion: batch/v1
kind: Job
metadata:
  generateName: stormgauge-
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # A shard that starts again would be alone with its part of the load.
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: shard
          image: ${IMAGE}
          workingDir: /load
          command: [stormgauge, run, workload.toml, --shard, auto, --start-at, "${START}", --out, "${START}/{shard}"]
          env:
            # Kubernetes tells a pod its index, but not how many there are.
            - { name: STORMGAUGE_SHARDS, value: "4" }
          # No CPU limit: throttling would stall the generator.
          resources: { requests: { cpu: "2", memory: 512Mi } }
          volumeMounts:
            - { name: load, mountPath: /load }
      volumes:
        - { name: load, persistentVolumeClaim: { claimName: stormgauge } }
