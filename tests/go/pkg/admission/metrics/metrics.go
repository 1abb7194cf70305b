// Package metrics has the functions at which a call's end is probed, with the apiserver's arguments.
package metrics

import (
	"context"
	"time"
)

type AdmissionMetrics struct{}

// A function that calls no other has no stack check, and would not be probed.
//
//go:noinline
func note(string) {}

//go:noinline
func (*AdmissionMetrics) ObserveWebhook(_ context.Context, name string, took time.Duration, rejected bool, attributes any, step string, status int) {
	note(name)
}

//go:noinline
func (*AdmissionMetrics) ObserveWebhookRejection(_ context.Context, name, step, operation, errorType string, status int) {
	note(name)
}

//go:noinline
func (*AdmissionMetrics) ObserveWebhookFailOpen(_ context.Context, name, step string) {
	note(name)
}
