// Package mutating has the function at which such a call's start is probed.
package mutating

import (
	"context"

	"k8s.io/apiserver/pkg/util/webhook"
)

type mutatingDispatcher struct{}

//go:noinline
func (*mutatingDispatcher) callAttrMutatingHook(ctx context.Context, hook *webhook.Webhook, _ *webhook.Invocation, _ *webhook.Attributes) error {
	return hook.Post(ctx)
}

func Call(ctx context.Context, hook *webhook.Webhook) error {
	return new(mutatingDispatcher).callAttrMutatingHook(ctx, hook, nil, webhook.Request)
}
