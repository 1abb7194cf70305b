# Clusters are kept apart by the labels `cluster` and `job`. Either may be missing.
groups:
  - name: hookwatch
    interval: 10s
    rules:
      # The agents say what fails. A webhook that someone has bypassed fails open on purpose, and is only a risk.
      - record: hookwatch:failing_calls
        expr: |
          hookwatch_failing_share{webhook!="",outcome="rejected"} >= 0.1
          or hookwatch_failing_share{webhook!="",outcome="admitted_unchecked"} unless on (cluster, job, webhook) hookwatch_risk{cause="bypassed"}
      - record: hookwatch:shared_targets
        expr: count without (webhook) (group by (cluster, job, instance, target, webhook) (hookwatch_webhook_info)) > 1
      # An alert on calls has no label for the cause or the host, so that one outage pages once. It has `target` in place
      # of `webhook` if that target serves several webhooks, or if its calls are not seen.
      - record: hookwatch:failing
        expr: |
          max by (cluster, job, instance, webhook, configuration, outcome, cause) (
            hookwatch:failing_calls unless on (cluster, job, instance, target) hookwatch:shared_targets
          )
          or max by (cluster, job, instance, target, outcome, cause) (
            hookwatch:failing_calls and on (cluster, job, instance, target) hookwatch:shared_targets
            or hookwatch_failing_share{webhook=""}
          )
      # Where scrapes are more than 30 s apart, a minute may hold only one sample, and increase() gives
      # nothing. The step between the last two samples then stands in for it.
      - record: hookwatch:answering
        expr: |
          sum by (cluster, job, instance, target, webhook) (
            increase(hookwatch_calls_total{outcome="answered"}[1m]) or irate(hookwatch_calls_total{outcome="answered"}[150s])
          ) > 0

      - record: hookwatch:pod_calls:increase1m
        expr: |
          sum by (cluster, job, target, backend_pod, outcome) (
            increase(hookwatch_backend_calls_total{outcome!="cancelled"}[1m])
            or irate(hookwatch_backend_calls_total{outcome!="cancelled"}[150s]) * 60
          )
      - record: hookwatch:pod_calls:failed_share
        expr: |
          sum without (outcome) (hookwatch:pod_calls:increase1m{outcome!="answered"})
            / (sum without (outcome) (hookwatch:pod_calls:increase1m) > 0)
      # Over all masters, half of one pod's calls fail, while another pod of its target fails none.
      # Each webhook of that target whose calls fail gets a series.
      - record: hookwatch:pod_failing
        expr: |
          topk by (cluster, job, target) (1,
            hookwatch:pod_calls:failed_share >= 0.5 and on (cluster, job, target) hookwatch:pod_calls:failed_share == 0
          )
          * on (cluster, job, target) group_right (backend_pod)
          group by (cluster, job, target, webhook) (hookwatch_failing_share{webhook!=""})
          or on (cluster, job, target, webhook) max by (cluster, job, target, webhook, backend_pod) (hookwatch_target_down_info{backend_pod!=""})

      # A monitor is on no master, so it counts as 0 of them. If its cluster has agents too, it pages
      # under their job, so that one outage is one alert.
      - record: hookwatch:monitors
        expr: |
          0 * group by (cluster, job, instance) (hookwatch_monitor_api_up) * on (cluster) group_left (agents_job)
            topk by (cluster) (1, label_replace(group by (cluster, job) (hookwatch_watched_processes{cluster!=""}), "agents_job", "$1", "job", "(.*)"))
          or on (cluster, job, instance) 0 * group by (cluster, job, instance) (hookwatch_monitor_api_up)
      - record: hookwatch:failing_masters
        expr: group without (cause) (hookwatch:failing) unless on (cluster, job, instance) hookwatch:monitors
      - record: hookwatch:failing:masters
        expr: |
          count without (instance) (hookwatch:failing_masters)
          or max by (cluster, job, webhook, configuration, target, outcome) (
            label_replace(hookwatch:failing * on (cluster, job, instance) group_left (agents_job) hookwatch:monitors, "job", "$1", "agents_job", "(.+)")
          )
      # The cause that most hosts give. `unknown` is named only if none gives another.
      - record: hookwatch:cause_weights
        expr: |
          count by (cluster, job, webhook, target, cause) (hookwatch:failing{cause!="unknown"})
          or 0 * group by (cluster, job, webhook, target, cause) (hookwatch:failing)
      - record: hookwatch:commonest_cause
        expr: |
          topk by (cluster, job, webhook, target) (1, max by (cluster, job, webhook, target, cause) (
            hookwatch:cause_weights
            or label_replace(hookwatch:cause_weights + on (cluster, job) group_left (agents_job) max by (cluster, job, agents_job) (hookwatch:monitors),
              "job", "$1", "agents_job", "(.+)")
          ))

      # The agents show a blip only briefly, so 70 s outlast it however seldom they are scraped.
      - alert: HookwatchFlowsFailing
        expr: sum without (outcome) (hookwatch:failing:masters{outcome="rejected"})
        for: 70s
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $where := printf "cluster=%q,job=~%q" $labels.cluster (or (and $labels.cluster ".*") $labels.job) -}}
            {{ $failing := printf "(hookwatch:failing_calls{%s,webhook=%q} or hookwatch:failing_calls{%s,target=%q})" $where $labels.webhook $where $labels.target -}}
            {{ $webhooks := printf "group by (webhook) (%s)" $failing | query | sortByLabel "webhook" -}}
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}{{ if or $labels.webhook $webhooks }}Calls{{ else }}Connections{{ end }} to {{ or $labels.webhook $labels.target }}
            fail{{ if $value }} on {{ $value }} of the masters{{ end }}:
            {{ with printf "hookwatch:commonest_cause{cluster=%q,job=%q,webhook=%q,target=%q}" $labels.cluster $labels.job $labels.webhook $labels.target | query }}{{ . | first | label "cause" }}{{ end }}{{ with printf "hookwatch_root_cause_rule_info and on (rule) (hookwatch_root_cause_info{certainty!='possible'} and on (cluster, job, target) %s)" $failing | query }}, since {{ . | first | label "reason" }}{{ end }}{{ with printf "hookwatch:pod_failing and on (cluster, job, webhook) %s" $failing | query }}, only at the pod {{ . | first | label "backend_pod" }}{{ end }}
            {{- if and $labels.target $webhooks }}. Its webhooks that fail: {{ range $index, $one := $webhooks }}{{ if $index }}, {{ end }}{{ label "webhook" $one }}{{ end }}{{ end }}
          cause: &cause >-
            {{ with printf "hookwatch:commonest_cause{cluster=%q,job=%q,webhook=%q,target=%q}" $labels.cluster $labels.job $labels.webhook $labels.target | query }}{{ . | first | label "cause" }}{{ end }}
          description: &first_step >-
            {{ with $labels.job }}Job {{ . }}. {{ end -}}
            {{ with printf "group by (configuration) (hookwatch_webhook_info{cluster=%q,job=%q,webhook=%q,configuration!=''})" $labels.cluster $labels.job $labels.webhook | query -}}
            Configuration {{ with $labels.configuration }}{{ . }}{{ else }}{{ range $index, $one := sortByLabel "configuration" . }}{{ if $index }} or {{ end }}{{ label "configuration" $one }}{{ end }}{{ end }}. {{ end -}}
            {{ with printf "hookwatch_cause_info and on (cause) hookwatch:commonest_cause{cluster=%q,job=%q,webhook=%q,target=%q}" $labels.cluster $labels.job $labels.webhook $labels.target | query -}}
            {{ . | first | label "first_step" }} {{ end -}}
            `hookwatch status --cluster` has the evidence, the exact fix and the way out.
      - alert: HookwatchWebhookFailingOpen
        expr: |
          sum without (outcome) (hookwatch:failing:masters{outcome="admitted_unchecked"})
          unless on (cluster, job, target) hookwatch:failing:masters{outcome="rejected",target!=""}
        for: 70s
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $where := printf "cluster=%q,job=~%q" $labels.cluster (or (and $labels.cluster ".*") $labels.job) -}}
            {{ $failing := printf "(hookwatch:failing_calls{%s,webhook=%q} or hookwatch:failing_calls{%s,target=%q})" $where $labels.webhook $where $labels.target -}}
            {{ $webhooks := printf "group by (webhook) (%s)" $failing | query | sortByLabel "webhook" -}}
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}{{ or $labels.webhook $labels.target }}
            fails open{{ if $value }} on {{ $value }} of the masters{{ end }}, so requests are admitted unchecked:
            {{ with printf "hookwatch:commonest_cause{cluster=%q,job=%q,webhook=%q,target=%q}" $labels.cluster $labels.job $labels.webhook $labels.target | query }}{{ . | first | label "cause" }}{{ end }}{{ with printf "hookwatch_root_cause_rule_info and on (rule) (hookwatch_root_cause_info{certainty!='possible'} and on (cluster, job, target) %s)" $failing | query }}, since {{ . | first | label "reason" }}{{ end }}{{ with printf "hookwatch:pod_failing and on (cluster, job, webhook) %s" $failing | query }}, only at the pod {{ . | first | label "backend_pod" }}{{ end }}
            {{- if and $labels.target $webhooks }}. Its webhooks that fail: {{ range $index, $one := $webhooks }}{{ if $index }}, {{ end }}{{ label "webhook" $one }}{{ end }}{{ end }}
          cause: *cause
          description: *first_step
      - alert: HookwatchOneMasterFailing
        expr: |
          group without (outcome) (hookwatch:failing_masters)
          and on (cluster, job, webhook, configuration, target) count without (instance) (group without (outcome) (hookwatch:failing_masters)) == 1
          and on (cluster, job, webhook, target) (
            (
              sum without (target) (hookwatch:answering)
              or sum without (webhook) (hookwatch:answering)
              or increase(hookwatch_connects_total{result="ok"}[5m]) > 0
              or hookwatch_open_flows > 0
            )
            unless on (cluster, job, instance, webhook, target) hookwatch:failing
            unless on (cluster, job, instance) hookwatch:monitors
          )
          unless on (cluster, job, webhook) hookwatch:pod_failing
          unless on (cluster, job, target) hookwatch:pod_failing
        for: 70s
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}Only {{ $labels.instance }} cannot call {{ or $labels.webhook $labels.target }}:
            {{ with printf "hookwatch:commonest_cause{cluster=%q,job=%q,webhook=%q,target=%q}" $labels.cluster $labels.job $labels.webhook $labels.target | query }}{{ . | first | label "cause" }}{{ end }}
          cause: *cause
          description: The other masters reach it, so look at this host and its network before the webhook.
      - alert: HookwatchPodFailing
        expr: max by (cluster, job, webhook, target, backend_pod) (hookwatch:pod_failing)
        for: 70s
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}Calls to {{ $labels.webhook }}
            fail at the pod {{ $labels.backend_pod }}, and other pods of {{ $labels.target }} work
          description: Look at that pod and its node, and not at the masters. `hookwatch status --cluster` has the cause.
      - alert: HookwatchDenyingWithErrors
        expr: |
          sum by (cluster, job, webhook) (increase(hookwatch_denials_total{code="5xx"}[3m]))
            / sum by (cluster, job, webhook) (increase(hookwatch_calls_total{outcome="answered"}[3m])) >= 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}{{ $labels.webhook }}
            denies {{ $value | humanizePercentage }} of its requests with a 5xx code
          description: That is usually the webhook's own fault, and no policy. Read its log. Failing open does not apply to a denial.
      # Where calls are seen, a slow answer that arrives in time is left to the risk `latency_near_timeout`.
      - alert: HookwatchFlowsStalled
        expr: |
          sum by (cluster, job, instance, target) (
            hookwatch_stalled_flows{cause!="slow_response"}
            or hookwatch_stalled_flows unless on (cluster, job, instance, target) hookwatch:answering
          ) > 0
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}Calls from {{ $labels.instance }} to {{ $labels.target }} hang:
            {{ with printf "topk(1, hookwatch_stalled_flows{cluster=%q,job=%q,instance=%q,target=%q})" $labels.cluster $labels.job $labels.instance $labels.target | query }}{{ . | first | label "cause" }}{{ end }}
          cause: >-
            {{ with printf "topk(1, hookwatch_stalled_flows{cluster=%q,job=%q,instance=%q,target=%q})" $labels.cluster $labels.job $labels.instance $labels.target | query }}{{ . | first | label "cause" }}{{ end }}
          description: Run `hookwatch status` on that host for the evidence and the fix.
      - alert: HookwatchPathBroken
        expr: hookwatch_path_up == 0
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}{{ $labels.instance }} has no way to {{ or $labels.range $labels.target }}
          description: Run `hookwatch status` on that host to see whether it lacks an address, a route or a link.
      - alert: HookwatchRisk
        expr: max by (cluster, job, cause, webhook) (hookwatch_risk{cause!="single_replica"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}{{ or $labels.webhook "The apiserver" }} is at risk: {{ $labels.cause }}
          cause: "{{ $labels.cause }}"
          description: >-
            {{ with printf "hookwatch_cause_info{cause=%q}" $labels.cause | query }}{{ . | first | label "first_step" }} {{ end -}}
            `hookwatch status` on a master, or in the monitor's pod, has the details.
      - alert: HookwatchApiUnreachable
        expr: hookwatch_monitor_api_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}The API does not answer the monitor {{ $labels.instance }}, so no webhook is tested
          cause: apiserver_unreachable
          description: Check that the apiserver runs, and that the monitor's credentials have not expired.
      - alert: HookwatchBlind
        expr: |
          hookwatch_watched_processes == 0
          or (up == 0 and on (cluster, job, instance) max_over_time(hookwatch_build_info[1d]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}hookwatch on {{ $labels.instance }} is down or sees no apiserver
          description: Its silence means nothing until this is mended.
      - alert: HookwatchLosingEvents
        expr: increase(hookwatch_events_lost_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}hookwatch on {{ $labels.instance }} is losing events
          description: The `lost` events in `hookwatch tail` name the buffer.
