// An HTTPS CONNECT proxy that dials each pod itself, as RKE2's server does for its apiserver.
//
// Usage: go-connect ADDRESS CERTIFICATE.
package main

import (
	"io"
	"log"
	"net"
	"net/http"
	"os"
)

func serve(w http.ResponseWriter, r *http.Request) {
	pod, err := (&net.Dialer{}).DialContext(r.Context(), "tcp", r.Host)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	defer pod.Close()
	client, buffered, err := w.(http.Hijacker).Hijack()
	if err != nil {
		return
	}
	defer client.Close()
	_, _ = io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
	go func() {
		_, _ = io.Copy(pod, buffered)
		pod.Close()
	}()
	_, _ = io.Copy(client, pod)
}

func main() {
	listener, err := net.Listen("tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	log.Print("listening")
	log.Fatal(http.ServeTLS(listener, http.HandlerFunc(serve), os.Args[2], os.Args[2]))
}
