# Made by `cargo xtask generate` from deploy/chart. Edit the chart.
---
# Source: hookwatch/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hookwatch
  namespace: kube-system
  labels:
    app.kubernetes.io/name: hookwatch
    app.kubernetes.io/instance: "hookwatch"
---
# Source: hookwatch/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hookwatch
  labels:
    app.kubernetes.io/name: hookwatch
    app.kubernetes.io/instance: "hookwatch"
rules:
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations], verbs: [list, watch]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, watch]}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs, networkpolicies], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets, replicasets, controllerrevisions], verbs: [list]}
  - {apiGroups: [""], resources: [events, nodes], verbs: [list]}
  - {apiGroups: [cert-manager.io], resources: [certificates], verbs: [list]}
  # To see whether a webhook's selectors catch a leader's lock.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
---
# Source: hookwatch/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hookwatch
  labels:
    app.kubernetes.io/name: hookwatch
    app.kubernetes.io/instance: "hookwatch"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hookwatch}
subjects:
  - {kind: ServiceAccount, name: hookwatch, namespace: kube-system}

---
# Source: hookwatch/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hookwatch
  namespace: kube-system
  labels:
    app.kubernetes.io/name: hookwatch
    app.kubernetes.io/instance: "hookwatch"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hookwatch
      app.kubernetes.io/instance: "hookwatch"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: hookwatch
        app.kubernetes.io/name: hookwatch
    spec:
      serviceAccountName: hookwatch
      priorityClassName: "system-node-critical"
      hostNetwork: true
      hostPID: true
      # Names must resolve as they do for the apiserver.
      dnsPolicy: Default
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
              - matchExpressions: [{key: node-role.kubernetes.io/master, operator: Exists}]
              - matchExpressions: [{key: node.kubernetes.io/microk8s-controlplane, operator: Exists}]
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: node-role.kubernetes.io/master, operator: Exists}
        - {key: node.kubernetes.io/microk8s-controlplane, operator: Exists}
        - key: CriticalAddonsOnly
          operator: Exists
        - key: node-role.kubernetes.io/etcd
          operator: Exists
        - key: node.kubernetes.io/not-ready
          operator: Exists
      containers:
        - name: hookwatch
          image: localhost/hookwatch:0.4.0
          imagePullPolicy: IfNotPresent
          args: ["run"]
          env:
            - name: HOOKWATCH_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: HOOKWATCH_LISTEN
              value: "$(HOST_IP):9447"
            - name: HOOKWATCH_API_SERVER
              value: "https://127.0.0.1:6443"
            - name: HOOKWATCH_DROP_SYS_ADMIN
              value: "true"
            - name: HOOKWATCH_READER_KEY
              value: /etc/hookwatch/reader/key
          ports:
            - {name: metrics, containerPort: 9447}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            limits:
              memory: 192Mi
            requests:
              cpu: 10m
              memory: 48Mi
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: ["BPF","PERFMON","NET_ADMIN","SYS_PTRACE","DAC_READ_SEARCH","SYS_ADMIN"]
            # The runtimes' default profiles forbid reading other processes in /proc, and some forbid bpf().
            seccompProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: state, mountPath: /var/lib/hookwatch}
            - {name: socket, mountPath: /run/hookwatch}
            - {name: cgroup, mountPath: /host/sys/fs/cgroup, readOnly: true}
            - {name: reader, mountPath: /etc/hookwatch/reader, readOnly: true}
      volumes:
        - name: state
          hostPath: {path: /var/lib/hookwatch, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: /run/hookwatch, type: DirectoryOrCreate}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: reader
          secret: {secretName: hookwatch-reader, optional: true}
