// A tunnel that speaks both of an egress selector's protocols on one Unix socket, and dials the pods itself.
// Its errors are those that Konnectivity and Envoy give.
//
// Usage: go-tunnel SOCKET MODE-FILE. The file is read for each dial, and holds one of the lab's `TunnelMode`.
package main

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"
)

func mode() string {
	word, _ := os.ReadFile(os.Args[2])
	return string(word)
}

var errNoAgent = errors.New("No agent available")

func dial(address string) (net.Conn, error) {
	switch mode() {
	case "no_agent":
		return nil, errNoAgent
	case "address_not_allowed":
		return nil, errors.New("Address is not allowed")
	case "cut":
		select {}
	}
	connection, err := net.DialTimeout("tcp", address, 5*time.Second)
	if err == nil {
		go closeWithTheAgent(connection)
	}
	return connection, err
}

// An agent that goes away takes its connections with it.
func closeWithTheAgent(connection net.Conn) {
	for connection.SetWriteDeadline(time.Time{}) == nil {
		if mode() == "no_agent" {
			connection.Close()
		}
		time.Sleep(500 * time.Millisecond)
	}
}

func status(err error) int {
	var network net.Error
	switch {
	case err == errNoAgent:
		return http.StatusInternalServerError
	case mode() == "envoy":
		return http.StatusServiceUnavailable
	case errors.As(err, &network) && network.Timeout():
		return http.StatusGatewayTimeout
	}
	return http.StatusBadGateway
}

func serveConnect(w http.ResponseWriter, r *http.Request) {
	client, buffered, err := w.(http.Hijacker).Hijack()
	if err != nil {
		return
	}
	defer client.Close()
	const connected = "HTTP/1.1 200 OK\r\n\r\n"
	isEarly := mode() == "connected_before_the_dial"
	if isEarly {
		fmt.Fprint(client, connected)
	}
	pod, err := dial(r.RequestURI)
	if err != nil {
		fmt.Fprintf(client, "HTTP/1.1 %d %s\r\nContent-Length: 0\r\n\r\n", status(err), http.StatusText(status(err)))
		return
	}
	defer pod.Close()
	if !isEarly {
		fmt.Fprint(client, connected)
	}
	go func() {
		_, _ = io.Copy(pod, buffered)
		pod.Close()
	}()
	_, _ = io.Copy(client, pod)
}

func serve(w http.ResponseWriter, r *http.Request) {
	if r.Method == http.MethodConnect {
		serveConnect(w, r)
	} else {
		serveStream(w, r)
	}
}

func main() {
	_ = os.Remove(os.Args[1])
	listener, err := net.Listen("unix", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	server := http.Server{Handler: http.HandlerFunc(serve), Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	log.Print("listening")
	log.Fatal(server.Serve(listener))
}
