# All that `hookwatch check` can use without the right to write, which its real calls take. A test whose permission is
# missing is skipped, and says so.
#
#   kubectl apply -f deploy/check-role.yaml
#   kubectl create clusterrolebinding hookwatch-check --clusterrole=hookwatch-check --user=NAME
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hookwatch-check
rules:
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations], verbs: [list]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list]}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs, networkpolicies], verbs: [list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
  - {apiGroups: [""], resources: [services, pods], verbs: [list]}
  # To say why a webhook fails. `check` also reads its pods' logs and the certificates in their Secrets, if it may.
  - {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets, replicasets, controllerrevisions], verbs: [list]}
  - {apiGroups: [""], resources: [events, nodes], verbs: [list]}
  - {apiGroups: [cert-manager.io], resources: [certificates], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list]}
  # The apiserver's own counts of failed calls.
  - {nonResourceURLs: [/metrics], verbs: [get]}
  # These two let their holder connect to any port of any pod. A Role in each webhook's namespace does as well.
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
