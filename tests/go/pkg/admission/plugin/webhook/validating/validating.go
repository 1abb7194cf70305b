// Package validating has the function at which such a call's start is probed.
package validating

import (
	"context"

	"k8s.io/apiserver/pkg/util/webhook"
)

type validatingDispatcher struct{}

//go:noinline
func (*validatingDispatcher) callHook(ctx context.Context, hook *webhook.Webhook, _ *webhook.Invocation, _ *webhook.Attributes) error {
	return hook.Post(ctx)
}

func Call(ctx context.Context, hook *webhook.Webhook) error {
	return new(validatingDispatcher).callHook(ctx, hook, nil, webhook.Request)
}
