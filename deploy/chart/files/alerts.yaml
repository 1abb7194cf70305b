groups:
  - name: hookwatch
    interval: 10s
    rules:
      # Where scrapes are more than 30 s apart, a minute may hold only one sample, and increase() gives
      # nothing. The step between the last two samples then stands in for it.
      - record: hookwatch:target_calls:increase1m
        expr: |
          sum by (job, instance, target, webhook, outcome) (
            increase(hookwatch_calls_total{outcome!="cancelled"}[1m])
            or irate(hookwatch_calls_total{outcome!="cancelled"}[150s]) * 60
          )
      - record: hookwatch:calls:increase1m
        expr: sum by (job, instance, webhook, outcome) (hookwatch:target_calls:increase1m)
      - record: hookwatch:connects:increase1m
        expr: increase(hookwatch_connects_total[1m]) or irate(hookwatch_connects_total[150s]) * 60
      # For a webhook that is called too seldom for the one-minute window: it has failed in three
      # different half minutes, once of late, and has answered nothing.
      - record: hookwatch:seldom_called_target:failing
        expr: |
          sum by (job, instance, target, webhook, outcome) (
            changes(hookwatch_calls_total{outcome=~"rejected|admitted_unchecked"}[5m:30s]) >= 3
            and (increase(hookwatch_calls_total[100s]) or irate(hookwatch_calls_total[150s])) > 0
          )
          unless on (job, instance, target, webhook) increase(hookwatch_calls_total{outcome="answered"}[2m]) > 0
      - record: hookwatch:seldom_called:failing
        expr: sum by (job, instance, webhook, outcome) (hookwatch:seldom_called_target:failing)
      # Two configurations may hold webhooks of one name. Each is judged alone, by its target, and
      # its alerts have a `configuration` label.
      - record: hookwatch:namesakes
        expr: |
          topk by (job, target, webhook) (1, max by (job, target, webhook, configuration) (hookwatch_webhook_info{configuration!=""}))
          and on (job, webhook) count by (job, webhook) (count by (job, webhook, configuration) (hookwatch_webhook_info{configuration!=""})) > 1
      - record: hookwatch:target_calls:failing
        expr: |
          hookwatch:target_calls:increase1m{outcome="rejected"}
            / ignoring (outcome) group_left sum without (outcome) (hookwatch:target_calls:increase1m) >= 0.1
          or hookwatch:target_calls:increase1m{outcome="admitted_unchecked"} > 0
          or hookwatch:seldom_called_target:failing
      - record: hookwatch:calls:failing
        expr: |
          max by (job, instance, webhook, configuration, outcome) (
            hookwatch:target_calls:failing * on (job, target, webhook) group_left (configuration) hookwatch:namesakes
            or on (job, instance, target, webhook, outcome) hookwatch:target_calls:failing
          )
      # An alert on calls has no label for the cause or the host, so that one outage pages once.
      # Targets whose calls are not seen are judged by their dials, and have `target` for `webhook`.
      - record: hookwatch:rejecting
        expr: |
          sum without (outcome) (hookwatch:calls:failing{outcome="rejected"})
          or max by (job, instance, webhook) (hookwatch_target_down_info)
          or (
            sum by (job, instance, target) (hookwatch:connects:increase1m{result="failed"})
              / sum by (job, instance, target) (hookwatch:connects:increase1m) >= 0.5
            unless on (job, instance, target) hookwatch_calls_total
          )
      - record: hookwatch:failing_open
        expr: sum without (outcome) (hookwatch:calls:failing{outcome="admitted_unchecked"})
      - record: hookwatch:failing
        expr: hookwatch:rejecting or hookwatch:failing_open
      - record: hookwatch:failures_by_cause:recent
        expr: |
          sum by (job, webhook, cause) (
            increase(hookwatch_call_failures_total[2m]) or irate(hookwatch_call_failures_total[150s]) * 120
          )
          or max by (job, webhook, cause) (hookwatch_target_down_info)
          or sum by (job, target, cause) (
            increase(hookwatch_flow_failures_total[2m]) or irate(hookwatch_flow_failures_total[150s]) * 120
          )

      - record: hookwatch:pod_calls:increase1m
        expr: |
          sum by (job, target, backend_pod, outcome) (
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
          topk by (job, target) (1,
            hookwatch:pod_calls:failed_share >= 0.5 and on (job, target) hookwatch:pod_calls:failed_share == 0
          )
          * on (job, target) group_right (backend_pod)
          group by (job, target, webhook) (hookwatch:target_calls:increase1m{outcome!="answered"} > 0)

      # No alert uses these four. They are for the dashboards and rules of those who rely on them.
      # A counter appears with its first failure, and increase() cannot see a step up from
      # nothing. The failure's age covers an agent that restarts at the same count, and keeps a
      # Prometheus that has only just begun to scrape from taking old failures for new.
      - record: hookwatch:flow_failures:recent
        expr: |
          count by (job, instance, target, cause) (
            increase(hookwatch_flow_failures_total[5m]) > 0
            or (hookwatch_flow_failures_total > 0 unless hookwatch_flow_failures_total offset 5m)
            or hookwatch_last_failure_age_seconds < 300
          )
          unless on (job, instance, target, cause) hookwatch_last_failure_age_seconds >= 300
      # One cause for each target, since a target may also have several webhooks to join with.
      - record: hookwatch:failing_targets
        expr: |
          topk by (job, instance, target) (1,
            hookwatch:flow_failures:recent * on (job, instance, target, cause) hookwatch_flow_failures_total)
      - record: hookwatch:failing_webhooks
        expr: |
          hookwatch:failing_targets * on (job, instance, target) group_right (cause) hookwatch_webhook_info
          or on (job, instance, target) hookwatch:failing_targets
      - record: hookwatch:stalled_targets
        expr: topk by (job, instance, target) (1, hookwatch_stalled_flows > 0)

      # One failure stays in the window for less than a minute, so 70 s outlast any blip.
      - alert: HookwatchFlowsFailing
        expr: count by (job, webhook, configuration, target) (hookwatch:rejecting)
        for: 70s
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ if $labels.webhook }}Calls{{ else }}Connections{{ end }} to {{ or $labels.webhook $labels.target }} fail on {{ $value }} of the masters:
            {{ with printf "topk(1, hookwatch:failures_by_cause:recent{job=%q,webhook=%q,target=%q})" $labels.job $labels.webhook $labels.target | query }}{{ . | first | label "cause" }}{{ end }}{{ with printf "hookwatch:pod_failing{job=%q,webhook=%q}" $labels.job $labels.webhook | query }}, only at the pod {{ . | first | label "backend_pod" }}{{ end }}
          description: Run `hookwatch status` on a master for the evidence and the fix.
          runbook_url: >-
            file:///usr/share/doc/hookwatch/causes.md#{{ with printf "topk(1, hookwatch:failures_by_cause:recent{job=%q,webhook=%q,target=%q})" $labels.job $labels.webhook $labels.target | query }}{{ . | first | label "cause" }}{{ end }}
      - alert: HookwatchWebhookFailingOpen
        expr: count by (job, webhook, configuration) (hookwatch:failing_open)
        for: 70s
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.webhook }} fails open on {{ $value }} of the masters, so requests are admitted unchecked:
            {{ with printf "topk(1, hookwatch:failures_by_cause:recent{job=%q,webhook=%q,target=%q})" $labels.job $labels.webhook $labels.target | query }}{{ . | first | label "cause" }}{{ end }}{{ with printf "hookwatch:pod_failing{job=%q,webhook=%q}" $labels.job $labels.webhook | query }}, only at the pod {{ . | first | label "backend_pod" }}{{ end }}
          description: Run `hookwatch status` on a master for the evidence and the fix.
          runbook_url: >-
            file:///usr/share/doc/hookwatch/causes.md#{{ with printf "topk(1, hookwatch:failures_by_cause:recent{job=%q,webhook=%q,target=%q})" $labels.job $labels.webhook $labels.target | query }}{{ . | first | label "cause" }}{{ end }}
      - alert: HookwatchOneMasterFailing
        expr: |
          hookwatch:failing
          and on (job, webhook, configuration, target) count by (job, webhook, configuration, target) (hookwatch:failing) == 1
          and on (job, webhook, target) (
            (
              hookwatch:calls:increase1m{outcome="answered"} > 0
              or increase(hookwatch_connects_total{result="ok"}[5m]) > 0
              or hookwatch_open_flows > 0
            )
            unless on (job, instance, webhook, target) hookwatch:failing
          )
          unless on (job, webhook) hookwatch:pod_failing
        for: 70s
        labels: {severity: warning}
        annotations:
          summary: >-
            Only {{ $labels.instance }} cannot call {{ or $labels.webhook $labels.target }}:
            {{ with printf "topk(1, hookwatch:failures_by_cause:recent{job=%q,webhook=%q,target=%q})" $labels.job $labels.webhook $labels.target | query }}{{ . | first | label "cause" }}{{ end }}
          description: The other masters reach it, so look at this host and its network before the webhook.
          runbook_url: >-
            file:///usr/share/doc/hookwatch/causes.md#{{ with printf "topk(1, hookwatch:failures_by_cause:recent{job=%q,webhook=%q,target=%q})" $labels.job $labels.webhook $labels.target | query }}{{ . | first | label "cause" }}{{ end }}
      - alert: HookwatchPodFailing
        expr: max by (job, webhook, target, backend_pod) (hookwatch:pod_failing)
        for: 70s
        labels: {severity: warning}
        annotations:
          summary: "Calls to {{ $labels.webhook }} fail at the pod {{ $labels.backend_pod }}, and other pods of {{ $labels.target }} work"
          description: Look at that pod and its node, and not at the masters. `hookwatch status` has the cause.
          runbook_url: file:///usr/share/doc/hookwatch/metrics.md#alerts
      - alert: HookwatchDenyingWithErrors
        expr: |
          sum by (job, webhook) (increase(hookwatch_denials_total{code="5xx"}[3m]))
            / sum by (job, webhook) (increase(hookwatch_calls_total{outcome="answered"}[3m])) >= 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.webhook }} denies {{ $value | humanizePercentage }} of its requests with a 5xx code"
          description: That is usually the webhook's own fault, and no policy. Read its log. Failing open does not apply to a denial.
          runbook_url: file:///usr/share/doc/hookwatch/metrics.md#alerts
      # Where calls are seen, a slow answer that arrives in time is left to the risk `latency_near_timeout`.
      - alert: HookwatchFlowsStalled
        expr: |
          sum by (job, instance, target) (
            hookwatch_stalled_flows{cause!="slow_response"}
            or hookwatch_stalled_flows unless on (job, instance, target) hookwatch:target_calls:increase1m{outcome="answered"} > 0
          ) > 0
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: >-
            Calls from {{ $labels.instance }} to {{ $labels.target }} hang:
            {{ with printf "topk(1, hookwatch_stalled_flows{job=%q,instance=%q,target=%q})" $labels.job $labels.instance $labels.target | query }}{{ . | first | label "cause" }}{{ end }}
          description: Run `hookwatch status` on that host for the evidence and the fix.
          runbook_url: >-
            file:///usr/share/doc/hookwatch/causes.md#{{ with printf "topk(1, hookwatch_stalled_flows{job=%q,instance=%q,target=%q})" $labels.job $labels.instance $labels.target | query }}{{ . | first | label "cause" }}{{ end }}
      - alert: HookwatchPathBroken
        expr: hookwatch_path_up == 0
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no way to {{ or $labels.range $labels.target }}"
          description: Run `hookwatch status` on that host to see whether it lacks an address, a route or a link.
          runbook_url: file:///usr/share/doc/hookwatch/metrics.md#alerts
      - alert: HookwatchRisk
        expr: max by (job, cause, webhook) (hookwatch_risk{cause!="single_replica"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.webhook \"The apiserver\" }} has a risky configuration: {{ $labels.cause }}"
          description: Run `hookwatch status` on a master for the details and the fix.
          runbook_url: "file:///usr/share/doc/hookwatch/causes.md#{{ $labels.cause }}"
      - alert: HookwatchBlind
        expr: |
          hookwatch_watched_processes == 0
          or (up == 0 and on (job, instance) max_over_time(hookwatch_build_info[1d]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "hookwatch on {{ $labels.instance }} is down or sees no apiserver"
          description: Its silence means nothing until this is mended.
          runbook_url: file:///usr/share/doc/hookwatch/metrics.md#alerts
      - alert: HookwatchLosingEvents
        expr: increase(hookwatch_events_lost_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "hookwatch on {{ $labels.instance }} is losing events"
          description: The `lost` events in `hookwatch tail` name the buffer.
          runbook_url: file:///usr/share/doc/hookwatch/metrics.md#alerts
