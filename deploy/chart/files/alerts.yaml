# Clusters are kept apart by the labels `cluster` and `job`. Either may be missing.
groups:
  - name: hookwatch
    interval: 10s
    rules:
      # Where scrapes are more than 30 s apart, a minute may hold only one sample, and increase() gives
      # nothing. The step between the last two samples then stands in for it.
      - record: hookwatch:target_calls:increase1m
        expr: |
          sum by (cluster, job, instance, target, webhook, outcome) (
            increase(hookwatch_calls_total{outcome!="cancelled"}[1m])
            or irate(hookwatch_calls_total{outcome!="cancelled"}[150s]) * 60
          )
      - record: hookwatch:calls:increase1m
        expr: sum by (cluster, job, instance, webhook, outcome) (hookwatch:target_calls:increase1m)
      - record: hookwatch:connects:increase1m
        expr: increase(hookwatch_connects_total[1m]) or irate(hookwatch_connects_total[150s]) * 60
      # For a webhook that is called too seldom for the one-minute window: it has failed in three
      # different half minutes, once of late, and has answered nothing.
      - record: hookwatch:seldom_called_target:failing
        expr: |
          sum by (cluster, job, instance, target, webhook, outcome) (
            changes(hookwatch_calls_total{outcome=~"rejected|admitted_unchecked"}[5m:30s]) >= 3
            and (increase(hookwatch_calls_total[100s]) or irate(hookwatch_calls_total[150s])) > 0
          )
          unless on (cluster, job, instance, target, webhook) increase(hookwatch_calls_total{outcome="answered"}[2m]) > 0
      - record: hookwatch:seldom_called:failing
        expr: sum by (cluster, job, instance, webhook, outcome) (hookwatch:seldom_called_target:failing)
      # Two configurations may hold webhooks of one name. Each is judged alone, by its target, and
      # its alerts have a `configuration` label. Those that share their target too have one alert, which names both.
      - record: hookwatch:namesakes
        expr: |
          topk by (cluster, job, target, webhook) (1, max by (cluster, job, target, webhook, configuration) (hookwatch_webhook_info{configuration!=""}))
          and on (cluster, job, webhook) count by (cluster, job, webhook) (count by (cluster, job, webhook, configuration) (hookwatch_webhook_info{configuration!=""})) > 1
          and on (cluster, job, target, webhook) count by (cluster, job, target, webhook) (count by (cluster, job, target, webhook, configuration) (hookwatch_webhook_info{configuration!=""})) == 1
      - record: hookwatch:down
        expr: max by (cluster, job, instance, target, webhook) (hookwatch_target_down_info)
      - record: hookwatch:target_calls:failing
        expr: |
          hookwatch:target_calls:increase1m{outcome="rejected"}
            / ignoring (outcome) group_left sum without (outcome) (hookwatch:target_calls:increase1m) >= 0.1
          or hookwatch:target_calls:increase1m{outcome="admitted_unchecked"} > 0
          or hookwatch:seldom_called_target:failing
          or max by (cluster, job, instance, target, webhook, outcome) (hookwatch_every_call_fails)
          or label_replace(hookwatch:down and on (cluster, job, instance, target, webhook) hookwatch_webhook_info{failure_policy="Ignore"},
            "outcome", "admitted_unchecked", "", "")
          or label_replace(hookwatch:down unless on (cluster, job, instance, target, webhook) hookwatch_webhook_info{failure_policy="Ignore"},
            "outcome", "rejected", "", "")
      - record: hookwatch:calls:failing
        expr: |
          max by (cluster, job, instance, webhook, configuration, outcome) (
            hookwatch:target_calls:failing * on (cluster, job, target, webhook) group_left (configuration) hookwatch:namesakes
            or on (cluster, job, instance, target, webhook, outcome) hookwatch:target_calls:failing
          )
      # An alert on calls has no label for the cause or the host, so that one outage pages once.
      # Targets whose calls are not seen are judged by their dials, and have `target` for `webhook`.
      - record: hookwatch:rejecting
        expr: |
          sum without (outcome) (hookwatch:calls:failing{outcome="rejected"})
          or (
            sum by (cluster, job, instance, target) (hookwatch:connects:increase1m{result="failed"})
              / sum by (cluster, job, instance, target) (hookwatch:connects:increase1m) >= 0.5
            unless on (cluster, job, instance, target) hookwatch_calls_total
          )
      - record: hookwatch:failing_open
        expr: sum without (outcome) (hookwatch:calls:failing{outcome="admitted_unchecked"})
      - record: hookwatch:failing
        expr: hookwatch:rejecting or hookwatch:failing_open
      - record: hookwatch:failures_by_cause:recent
        expr: |
          sum by (cluster, job, webhook, cause) (
            increase(hookwatch_call_failures_total[2m]) or irate(hookwatch_call_failures_total[150s]) * 120
          )
          + on (cluster, job, webhook, cause) max by (cluster, job, webhook, cause) (hookwatch_every_call_fails)
          or sum by (cluster, job, webhook, cause) (
            increase(hookwatch_call_failures_total[2m]) or irate(hookwatch_call_failures_total[150s]) * 120
          )
          or max by (cluster, job, webhook, cause) (hookwatch_target_down_info)
          or sum by (cluster, job, target, cause) (
            increase(hookwatch_flow_failures_total[2m]) or irate(hookwatch_flow_failures_total[150s]) * 120
          )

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
          group by (cluster, job, target, webhook) (hookwatch:target_calls:increase1m{outcome!="answered"} > 0)
          or on (cluster, job, target, webhook) max by (cluster, job, target, webhook, backend_pod) (hookwatch_target_down_info{backend_pod!=""})

      # A monitor is on no master, so it counts as 0 of them. If its cluster has agents too, it pages
      # under their job, so that one outage is one alert.
      - record: hookwatch:monitors
        expr: |
          0 * group by (cluster, job, instance) (hookwatch_monitor_api_up) * on (cluster) group_left (agents_job)
            topk by (cluster) (1, label_replace(group by (cluster, job) (hookwatch_watched_processes{cluster!=""}), "agents_job", "$1", "job", "(.*)"))
          or on (cluster, job, instance) 0 * group by (cluster, job, instance) (hookwatch_monitor_api_up)
      - record: hookwatch:failing_masters
        expr: hookwatch:failing unless on (cluster, job, instance) hookwatch:monitors
      - record: hookwatch:rejecting:masters
        expr: |
          count by (cluster, job, webhook, configuration, target) (hookwatch:rejecting unless on (cluster, job, instance) hookwatch:monitors)
          or max by (cluster, job, webhook, configuration, target) (
            label_replace(hookwatch:rejecting * on (cluster, job, instance) group_left (agents_job) hookwatch:monitors, "job", "$1", "agents_job", "(.+)")
          )
      - record: hookwatch:failing_open:masters
        expr: |
          count by (cluster, job, webhook, configuration) (hookwatch:failing_open unless on (cluster, job, instance) hookwatch:monitors)
          or max by (cluster, job, webhook, configuration) (
            label_replace(hookwatch:failing_open * on (cluster, job, instance) group_left (agents_job) hookwatch:monitors, "job", "$1", "agents_job", "(.+)")
          )
      # `unknown` is named only if no other cause has failures.
      - record: hookwatch:cause_weights
        expr: hookwatch:failures_by_cause:recent{cause!="unknown"} or hookwatch:failures_by_cause:recent{cause="unknown"} / 1e9
      - record: hookwatch:commonest_cause
        expr: |
          topk by (cluster, job, webhook, target) (1, max by (cluster, job, webhook, target, cause) (
            hookwatch:cause_weights
            or label_replace(hookwatch:cause_weights + on (cluster, job) group_left (agents_job) max by (cluster, job, agents_job) (hookwatch:monitors),
              "job", "$1", "agents_job", "(.+)")
          ))

      # No alert uses these four. They are for the dashboards and rules of those who rely on them.
      # A counter appears with its first failure, and increase() cannot see a step up from
      # nothing. The failure's age covers an agent that restarts at the same count, and keeps a
      # Prometheus that has only just begun to scrape from taking old failures for new.
      - record: hookwatch:flow_failures:recent
        expr: |
          count by (cluster, job, instance, target, cause) (
            increase(hookwatch_flow_failures_total[5m]) > 0
            or (hookwatch_flow_failures_total > 0 unless hookwatch_flow_failures_total offset 5m)
            or hookwatch_last_failure_age_seconds < 300
          )
          unless on (cluster, job, instance, target, cause) hookwatch_last_failure_age_seconds >= 300
      # One cause for each target, since a target may also have several webhooks to join with.
      - record: hookwatch:failing_targets
        expr: |
          topk by (cluster, job, instance, target) (1,
            hookwatch:flow_failures:recent * on (cluster, job, instance, target, cause) hookwatch_flow_failures_total)
      - record: hookwatch:failing_webhooks
        expr: |
          hookwatch:failing_targets * on (cluster, job, instance, target) group_right (cause) hookwatch_webhook_info
          or on (cluster, job, instance, target) hookwatch:failing_targets
      - record: hookwatch:stalled_targets
        expr: topk by (cluster, job, instance, target) (1, hookwatch_stalled_flows > 0)

      # One failure stays in the window for less than a minute, so 70 s outlast any blip.
      - alert: HookwatchFlowsFailing
        expr: hookwatch:rejecting:masters
        for: 70s
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}{{ if $labels.webhook }}Calls{{ else }}Connections{{ end }} to {{ or $labels.webhook $labels.target }}
            fail{{ if $value }} on {{ $value }} of the masters{{ end }}:
            {{ with printf "hookwatch:commonest_cause{cluster=%q,job=%q,webhook=%q,target=%q}" $labels.cluster $labels.job $labels.webhook $labels.target | query }}{{ . | first | label "cause" }}{{ end }}{{ with printf "hookwatch:pod_failing{cluster=%q,job=%q,webhook=%q}" $labels.cluster $labels.job $labels.webhook | query }}, only at the pod {{ . | first | label "backend_pod" }}{{ end }}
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
        expr: hookwatch:failing_open:masters
        for: 70s
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with or $labels.cluster $externalLabels.cluster }}{{ . }}: {{ end }}{{ $labels.webhook }}
            fails open{{ if $value }} on {{ $value }} of the masters{{ end }}, so requests are admitted unchecked:
            {{ with printf "hookwatch:commonest_cause{cluster=%q,job=%q,webhook=%q,target=%q}" $labels.cluster $labels.job $labels.webhook $labels.target | query }}{{ . | first | label "cause" }}{{ end }}{{ with printf "hookwatch:pod_failing{cluster=%q,job=%q,webhook=%q}" $labels.cluster $labels.job $labels.webhook | query }}, only at the pod {{ . | first | label "backend_pod" }}{{ end }}
          cause: *cause
          description: *first_step
      - alert: HookwatchOneMasterFailing
        expr: |
          hookwatch:failing_masters
          and on (cluster, job, webhook, configuration, target) count by (cluster, job, webhook, configuration, target) (hookwatch:failing_masters) == 1
          and on (cluster, job, webhook, target) (
            (
              hookwatch:calls:increase1m{outcome="answered"} > 0
              or increase(hookwatch_connects_total{result="ok"}[5m]) > 0
              or hookwatch_open_flows > 0
            )
            unless on (cluster, job, instance, webhook, target) hookwatch:failing
            unless on (cluster, job, instance) hookwatch:monitors
          )
          unless on (cluster, job, webhook) hookwatch:pod_failing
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
            or hookwatch_stalled_flows unless on (cluster, job, instance, target) hookwatch:target_calls:increase1m{outcome="answered"} > 0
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
