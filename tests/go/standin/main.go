// A stand-in for kube-apiserver, small enough for an emulated guest. It enters the probed
// functions in the apiserver's order.
//
// Each line of input is `STEP POLICY NAME URL`, and is answered once that call has ended.
// `time N` makes N healthy calls to a TLS server of its own, and answers with the nanoseconds for one.
package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"time"

	"k8s.io/apiserver/pkg/admission/metrics"
	"k8s.io/apiserver/pkg/admission/plugin/webhook/mutating"
	"k8s.io/apiserver/pkg/admission/plugin/webhook/validating"
	"k8s.io/apiserver/pkg/util/webhook"
)

var observer metrics.AdmissionMetrics

func call(step string, hook *webhook.Webhook) string {
	ctx, began, dispatch := context.Background(), time.Now(), validating.Call
	if step == "admit" {
		dispatch = mutating.Call
	}
	err := dispatch(ctx, hook)
	if err == nil {
		observer.ObserveWebhook(ctx, hook.Name, time.Since(began), false, nil, step, 200)
		return "answered"
	}
	rejected := *hook.Policy == "Fail"
	if rejected {
		observer.ObserveWebhookRejection(ctx, hook.Name, step, "CREATE", "calling_webhook_error", 503)
	}
	observer.ObserveWebhook(ctx, hook.Name, time.Since(began), rejected, nil, step, 503)
	fmt.Fprint(io.Discard, err)
	if rejected {
		return "rejected"
	}
	observer.ObserveWebhookFailOpen(ctx, hook.Name, step)
	return "admitted_unchecked"
}

// One thread runs both ends, so that the time holds no wait for another core.
var ownServer = sync.OnceValue(func() string {
	runtime.GOMAXPROCS(1)
	server := httptest.NewTLSServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	http.DefaultClient = server.Client()
	return server.URL
})

func main() {
	timeout := int32(4)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		words := strings.Fields(lines.Text())
		if words[0] != "time" {
			fmt.Println(call(words[0], &webhook.Webhook{Policy: &words[1], Name: words[2], URL: &words[3], Timeout: &timeout}))
			continue
		}
		count, _ := strconv.Atoi(words[1])
		url, policy := ownServer(), "Fail"
		hook, began := webhook.Webhook{Name: "timed.example.com", URL: &url, Policy: &policy, Timeout: &timeout}, time.Now()
		for range count {
			call("validate", &hook)
		}
		fmt.Println(int(time.Since(began)) / count)
	}
}
