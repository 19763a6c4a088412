# A controller, and an agent on each GPU node. They need an image of deploy/Dockerfile, a
# ReadWriteMany claim named rankherd-shared, and two secrets:
#
#   kubectl create secret generic rankherd-token --from-literal=token=$(openssl rand -hex 32)
#   kubectl create secret tls rankherd-tls --cert=head.pem --key=head.key    # for DNS:rankherd
apiVersion: v1
kind: Service
metadata:
  name: rankherd
spec:
  selector: {app.kubernetes.io/name: rankherd, app.kubernetes.io/component: controller}
  # A restarted controller gives its agents only seconds to find it.
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 7470}
    - {name: dashboard, port: 7471}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rankherd-controller
spec:
  serviceName: rankherd
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: rankherd, app.kubernetes.io/component: controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rankherd, app.kubernetes.io/component: controller}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: controller
          image: rankherd
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - --listen=0.0.0.0:7470
            - --dashboard=0.0.0.0:7471
            - --state=/var/lib/rankherd
            - --tls-cert=/etc/rankherd/tls.crt
            - --tls-key=/etc/rankherd/tls.key
          env:
            - name: RANKHERD_TOKEN
              valueFrom: {secretKeyRef: {name: rankherd-token, key: token}}
          livenessProbe:
            httpGet: {path: /healthz, port: 7471, scheme: HTTPS}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: state, mountPath: /var/lib/rankherd}
            - {name: tls, mountPath: /etc/rankherd, readOnly: true}
            - {name: shared, mountPath: /shared}
      volumes:
        - {name: tls, secret: {secretName: rankherd-tls}}
        - {name: shared, persistentVolumeClaim: {claimName: rankherd-shared}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rankherd-agent
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: rankherd, app.kubernetes.io/component: agent}
  # Replacing an agent ends its node's jobs. Drain the node, and then delete the pod.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rankherd, app.kubernetes.io/component: agent}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: agent
          image: rankherd
          imagePullPolicy: IfNotPresent
          args: [agent, "--name=$(NODE)", "--address=$(POD_IP)"]
          env:
            - {name: RANKHERD_CONTROLLER, value: "rankherd:7470"}
            - {name: RANKHERD_TLS_CA, value: /etc/rankherd/tls.crt}
            - name: RANKHERD_TOKEN
              valueFrom: {secretKeyRef: {name: rankherd-token, key: token}}
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: tls, mountPath: /etc/rankherd, readOnly: true}
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: tls
          secret:
            secretName: rankherd-tls
            items: [{key: tls.crt, path: tls.crt}]
        - {name: shared, persistentVolumeClaim: {claimName: rankherd-shared}}
        - {name: shm, emptyDir: {medium: Memory}}
---
# Collectives are neither encrypted nor authenticated, so only agents' pods may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rankherd-agent
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: rankherd, app.kubernetes.io/component: agent}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: rankherd, app.kubernetes.io/component: agent}
