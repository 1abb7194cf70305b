groups:
  - name: hookwatch
    rules:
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

      - alert: HookwatchFlowsStalled
        expr: |
          hookwatch:stalled_targets * on (job, instance, target) group_right (cause) hookwatch_webhook_info
          or on (job, instance, target) hookwatch:stalled_targets
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "Calls from {{ $labels.instance }} to {{ or $labels.webhook $labels.target }} hang: {{ $labels.cause }}"
          description: Run `hookwatch status` on that host for the evidence and the fix.
          runbook_url: "file:///usr/share/doc/hookwatch/causes.md#{{ $labels.cause }}"
      - alert: HookwatchFlowsFailing
        expr: hookwatch:failing_webhooks{failure_policy!="Ignore"}
        labels: {severity: critical}
        annotations:
          summary: "Calls from {{ $labels.instance }} to {{ or $labels.webhook $labels.target }} fail: {{ $labels.cause }}"
          description: Run `hookwatch status` on that host for the evidence and the fix.
          runbook_url: "file:///usr/share/doc/hookwatch/causes.md#{{ $labels.cause }}"
      - alert: HookwatchWebhookFailingOpen
        expr: hookwatch:failing_webhooks{failure_policy="Ignore"}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.webhook }} fails open on {{ $labels.instance }}, so requests are admitted unchecked: {{ $labels.cause }}"
          description: Run `hookwatch status` on that host for the evidence and the fix.
          runbook_url: "file:///usr/share/doc/hookwatch/causes.md#{{ $labels.cause }}"
      - alert: HookwatchPathBroken
        expr: hookwatch_path_up == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no way to {{ or $labels.range $labels.target }}"
          description: Run `hookwatch status` on that host to see whether it lacks an address, a route or a link.
          runbook_url: file:///usr/share/doc/hookwatch/metrics.md#alerts
      - alert: HookwatchOneMasterFailing
        expr: |
          hookwatch:failing_targets
          and on (job, target) count by (job, target) (hookwatch:failing_targets) == 1
          and on (job, target) (
            (increase(hookwatch_connects_total{result="ok"}[5m]) > 0 or hookwatch_open_flows > 0)
            unless on (job, instance, target) hookwatch:failing_targets
          )
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $labels.instance }} cannot call {{ $labels.target }}: {{ $labels.cause }}"
          description: The other masters reach it, so look at this host and its network before the webhook.
          runbook_url: "file:///usr/share/doc/hookwatch/causes.md#{{ $labels.cause }}"
      - alert: HookwatchRisk
        expr: max by (job, cause, webhook) (hookwatch_risk) > 0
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
