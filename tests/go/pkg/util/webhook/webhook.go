// Package webhook holds the stand-in's types. Their fields lie where the apiserver's do.
package webhook

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"
)

type Webhook struct {
	Name    string
	URL     *string
	_       [7]uintptr
	Policy  *string
	_       [4]uintptr
	Timeout *int32
}

type Invocation struct{}

type Attributes struct {
	Record any
}

// Request is no dry run.
var Request = &Attributes{Record: new([23]uintptr)}

type ErrCallingWebhook struct {
	Name   string
	Reason error
}

//go:noinline
func (e *ErrCallingWebhook) Error() string {
	return e.Name + ": " + e.Reason.Error()
}

// Post makes the call, and words its error as the apiserver would.
func (hook *Webhook) Post(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(*hook.Timeout)*time.Second)
	defer cancel()
	url := fmt.Sprintf("%s?timeout=%ds", *hook.URL, *hook.Timeout)
	request, _ := http.NewRequestWithContext(ctx, "POST", url, nil)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return &ErrCallingWebhook{hook.Name, fmt.Errorf("failed to call webhook: %w", err)}
	}
	_, _ = io.Copy(io.Discard, response.Body)
	return response.Body.Close()
}
