{{- define "shardkeep.subjects" -}}
[{kind: ServiceAccount, name: {{ include "shardkeep.name" . }}, namespace: {{ .Release.Namespace | quote }}}]
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "shardkeep.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "shardkeep.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "shardkeep.name" . }}
  labels: {{- include "shardkeep.labels" . | nindent 4 }}
rules:
  - {apiGroups: [shardkeep.dev], resources: [trainingjobs], verbs: [list, watch, delete]}
  - {apiGroups: [shardkeep.dev], resources: [trainingjobs/status], verbs: [update]}
  - {apiGroups: [shardkeep.dev], resources: [trainingjobs/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [pods/resize], verbs: [patch]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch, create]}
  # Some clusters let a roster's owner reference change only for one who could delete it.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch, create, patch]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [create]}
  - {apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io], resources: [podgroups], verbs: [create, delete]}
  {{- if .Values.networkPolicy.enabled }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch, create]}
  {{- end }}
{{- range .Values.watchNamespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if . }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: {{ include "shardkeep.name" $ }}
  {{- if . }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "shardkeep.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "shardkeep.name" $ }}}
subjects: {{ include "shardkeep.subjects" $ }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "shardkeep.name" . }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "shardkeep.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ include "shardkeep.name" . }}], verbs: [get, patch]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "shardkeep.name" . }}-key], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "shardkeep.name" . }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "shardkeep.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "shardkeep.name" . }}-lease}
subjects: {{ include "shardkeep.subjects" . }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $.Release.Name }}-trainingjobs-{{ $role }}
  labels:
    {{- include "shardkeep.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [shardkeep.dev], resources: [trainingjobs, trainingjobs/scale], verbs: [{{ $verbs }}]}
{{- end }}
