image:
  # No image is published. Push your own, or import it on each master: see docs/deploying.md.
  repository: localhost/hookwatch
  # The chart's appVersion when empty.
  tag: ""
  # Such as sha256:0123…. It takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
# For the pods of the agents and of the monitor.
podLabels: {}
podAnnotations: {}

agents:
  # An agent on each control-plane node. Turn this off where the control plane is managed.
  enabled: true
  # Also grant SYS_ADMIN, without which no calls are seen before Linux 6.6.35 and on 6.7 to 6.9, and SYS_RESOURCE if
  # Helm finds a node with Linux 5.10. An agent gives up what its kernel does not need, so this may stay on.
  oldKernels: true

monitor:
  # One pod with no privilege, which tests every webhook through the API.
  enabled: false
  interval: 30s
  extraArgs: []
  # Where to reach the API, if not at its ClusterIP.
  apiServer: ""
  # Have the apiserver dial each webhook's pods. This permission lets its holder send a GET to any pod.
  podProxy: true
  # Fetch certificates through port-forwards, where a NetworkPolicy keeps the monitor from the pods.
  # This permission lets its holder connect to any port of any pod.
  portForward: false
  # A PersistentVolumeClaim for the whole journal. With none, the incidents are kept in a ConfigMap.
  existingClaim: ""
  # The agents' when empty.
  resources: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

reader:
  # Show verdicts and events to those who may get the Secret NAME-reader.
  enabled: true
  # Turn this off to make that Secret yourself, with a random `key`, as under a GitOps tool.
  createSecret: true

# The apiserver on the pod's own host. A ClusterIP may be the very thing that is broken. MicroK8s uses another port.
apiServer: https://127.0.0.1:6443
# For /metrics, /status, /healthz and /readyz, on the host's address. When empty it is 9447, or 9747 on
# OpenShift up to 4.15.
port: ""
# More flags for `hookwatch run`, such as --probe.
extraArgs: []

# When false, the container has only the capabilities below. Set it if a security policy defeats those.
privileged: false
# Add SYS_ADMIN for apiservers in other network namespaces. Add SYS_RESOURCE for Linux 5.10 if the chart is rendered
# with no cluster to ask, as `helm template` and Argo CD do.
capabilities: [BPF, PERFMON, NET_ADMIN, SYS_PTRACE, DAC_READ_SEARCH]

priorityClassName: system-node-critical
resources:
  requests: {cpu: 10m, memory: 48Mi}
  limits: {memory: 192Mi}

# A node with any one of these labels gets the agent, and taints with these keys are tolerated.
roles:
  - node-role.kubernetes.io/control-plane
  - node-role.kubernetes.io/master
  - node.kubernetes.io/microk8s-controlplane
tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}
  - {key: node-role.kubernetes.io/etcd, operator: Exists}
  # A master whose CNI is down is not ready, and that is when the agent is wanted.
  - {key: node.kubernetes.io/not-ready, operator: Exists}

tunnelAgents:
  # Also run on each worker, and follow the connections of Konnectivity's agent there. These pods get
  # SYS_ADMIN too, since that agent may be in a network namespace of its own.
  enabled: false

rbac:
  create: true
  # Read the pods that webhooks' Services select, to say why one is not ready.
  pods: true
  # Read the workloads of a webhook that fails, and their earlier revisions, to say what a rollout has changed.
  deployments: true
  # Read its Events, its nodes and its cert-manager Certificates too.
  events: true
  # The namespaces in which the logs of failing webhooks are read. The telling lines go into the journal, with whatever
  # looks like a secret masked.
  logNamespaces: []
  # Also list ConfigMaps and Endpoints, to find those that older operators use as leader locks.
  # The agent asks for their metadata alone, but RBAC cannot grant so little.
  legacyLocks: false

# This and prometheusRule are for the Prometheus operator.
podMonitor:
  enabled: false
  interval: 15s
  # The `cluster` label of the metrics, unless your Prometheus adds one.
  cluster: ""
  labels: {}

prometheusRule:
  enabled: false
  labels: {}
  # Where your responders can read docs/causes.md and docs/metrics.md. With none, alerts have no link.
  runbookBase: ""
  # The share of a webhook's calls that must be rejected for a page.
  rejectedShare: 0.1
  # The share of its answers that must be denials with a 5xx code for a warning.
  deniedShare: 0.1
  # Also warn of a webhook that fails closed and has one replica.
  singleReplica: false
  # Changes to single alerts, such as {HookwatchRisk: {enabled: false}, HookwatchBlind: {for: 15m, severity: critical}}.
  alerts: {}

dashboard:
  # A ConfigMap with the Grafana dashboard, for Grafana's sidecar to find by these labels.
  enabled: false
  labels: {grafana_dashboard: "1"}
  # The release's when empty.
  namespace: ""

openshift:
  # Create a SecurityContextConstraints. Implied on a cluster that has that kind.
  enabled: false
