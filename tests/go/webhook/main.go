// An admission and conversion webhook on Go's own HTTP server, as most real ones are.
//
// Usage: go-webhook IP PORT CERTIFICATE BEHAVIOUR-FILE. The file holds one of the words of the
// lab's `Behaviour`. It is read for each call, and once at the start for those that shape the server.
package main

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
)

type review struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Request    struct {
		UID               string
		Object            struct{ Data map[string]string }
		Objects           []map[string]any
		DesiredAPIVersion string
	}
}

func behaviour() string {
	word, _ := os.ReadFile(os.Args[4])
	return string(word)
}

var draining atomic.Bool

// On SIGTERM it serves until kube-proxy has had time to forget it, and has its clients hang up.
func drain(server *http.Server) {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	<-stop
	draining.Store(true)
	time.Sleep(3 * time.Second)
	_ = server.Shutdown(context.Background())
	os.Exit(0)
}

func serve(w http.ResponseWriter, r *http.Request) {
	if draining.Load() {
		w.Header().Set("Connection", "close")
	}
	if strings.HasPrefix(r.URL.Path, "/containerLogs/") {
		// It stands in for a kubelet. Each pod's log is a file beside that of its behaviour.
		http.ServeFile(w, r, os.Args[4]+"."+strings.Split(r.URL.Path, "/")[3])
		return
	}
	if behaviour() == "hang_on_any_request" {
		<-r.Context().Done()
		return
	}
	if r.Method != http.MethodPost && strings.HasPrefix(r.URL.Path, "/apis") && behaviour() == "unavailable" {
		http.Error(w, "the body holds hunter2", 503)
		return
	}
	if r.Method != http.MethodPost && strings.HasPrefix(r.URL.Path, "/apis") {
		// As an aggregated API, it passes the apiserver's test of its discovery.
		fmt.Fprint(w, "{}")
		return
	}
	if r.Method != http.MethodPost {
		http.NotFound(w, r)
		return
	}
	log.Print("posted")
	var in review
	body, _ := io.ReadAll(r.Body)
	_ = json.Unmarshal(body, &in)
	wanted, asked := behaviour(), in.Request.Object.Data
	switch wanted {
	case "panic":
		panic(http.ErrAbortHandler)
	case "panic_rarely":
		if rand.Intn(50) == 0 {
			panic(http.ErrAbortHandler)
		}
	case "error500":
		http.Error(w, "the body holds hunter2", 500)
		return
	case "garbage":
		fmt.Fprint(w, "<html>the body holds hunter2</html>")
		return
	case "html_as_json":
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, "<html>the body holds hunter2</html>")
		return
	case "patch_not_base64":
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"apiVersion":%q,"kind":%q,"response":{"uid":%q,"allowed":true,"patch":"[hunter2]"}}`,
			in.APIVersion, in.Kind, in.Request.UID)
		return
	case "pose_as_the_transport":
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(400)
		fmt.Fprint(w, `{"apiVersion":"v1","kind":"Status","status":"Failure","code":400,"message":"Post \"https://x?timeout=5s\": hunter2"}`)
		return
	case "hang_then_abort":
		<-r.Context().Done()
		panic(http.ErrAbortHandler)
	case "hang_after_headers":
		w.(http.Flusher).Flush()
		fallthrough
	case "hang":
		<-r.Context().Done()
		return
	}
	if ms, _ := strconv.Atoi(asked["sleep"]); ms > 0 {
		log.Print("sleeping")
		time.Sleep(time.Duration(ms) * time.Millisecond)
	}
	for _, object := range in.Request.Objects {
		object["apiVersion"] = in.Request.DesiredAPIVersion
	}
	response := map[string]any{
		"uid": in.Request.UID, "allowed": wanted != "deny",
		"convertedObjects": in.Request.Objects, "result": map[string]string{"status": "Success"},
	}
	switch wanted {
	case "patch_that_does_not_apply":
		response["patchType"] = "JSONPatch"
		response["patch"] = []byte(`[{"op":"add","path":"/metadata/annotations/hunter2","value":"x"}]`)
	case "patch_that_is_no_list":
		response["patchType"], response["patch"] = "JSONPatch", []byte(`{"hunter2":1}`)
	case "patch_without_its_type":
		response["patch"] = []byte(`[]`)
	case "wrong_uid":
		response["uid"] = "hunter2"
	case "wrong_version":
		in.APIVersion = "admission.k8s.io/v1beta1"
	case "refuse_to_convert":
		response["result"] = map[string]string{"status": "Failure", "message": "hunter2"}
	case "no_response":
		response = nil
	}
	padding, _ := strconv.Atoi(asked["answer"])
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(map[string]any{
		"apiVersion": in.APIVersion, "kind": in.Kind, "padding": strings.Repeat("x", padding),
		"response": response,
	})
}

func main() {
	// It has no flags, so it rejects any as Go programs do.
	_ = flag.CommandLine.Parse(os.Args[5:])
	server := http.Server{Handler: http.HandlerFunc(serve), ErrorLog: log.New(io.Discard, "", 0)}
	listener, err := net.Listen("tcp", net.JoinHostPort(os.Args[1], os.Args[2]))
	if err != nil {
		log.Fatal(err)
	}
	wanted := behaviour()
	go drain(&server)
	log.Print("listening")
	switch wanted {
	case "plain_http":
		log.Fatal(server.Serve(listener))
	case "hang_up_in_handshake":
		for {
			if connection, err := listener.Accept(); err == nil {
				_, _ = connection.Read(make([]byte, 4096))
				connection.Close()
			}
		}
	case "request_client_certificate":
		server.TLSConfig = &tls.Config{ClientAuth: tls.RequestClientCert}
	case "close_after_two_idle_seconds":
		server.IdleTimeout, server.ReadHeaderTimeout = 2*time.Second, 2*time.Second
	case "only_old_tls":
		server.TLSConfig = &tls.Config{MinVersion: tls.VersionTLS10, MaxVersion: tls.VersionTLS11}
	case "lose_the_certificate":
		lost := func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return nil, os.ErrNotExist }
		server.TLSConfig = &tls.Config{GetCertificate: lost}
	case "require_client_certificate":
		server.TLSConfig = &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	}
	if err := server.ServeTLS(listener, os.Args[3], os.Args[3]); err != http.ErrServerClosed {
		log.Fatal(err)
	}
	select {}
}
