// Konnectivity's gRPC stream, which carries one connection. Its few messages are encoded by hand, so
// that the lab needs only Go's own library.
package main

import (
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"sync"
)

// The types of packet. The member that holds a packet's content has the number that `content` gives.
const (
	dialRequest = iota
	dialResponse
	closeRequest
	closeResponse
	data
)

var content = map[uint64]uint64{dialRequest: 2, dialResponse: 3, data: 4, closeRequest: 5, closeResponse: 6}

const connectionID = 1

type message struct {
	numbers map[uint64]uint64
	texts   map[uint64][]byte
}

func decode(bytes []byte) message {
	decoded := message{map[uint64]uint64{}, map[uint64][]byte{}}
	for len(bytes) > 0 {
		tag, tagLength := binary.Uvarint(bytes)
		value, valueLength := binary.Uvarint(bytes[tagLength:])
		bytes = bytes[tagLength+valueLength:]
		if tag&7 == 0 {
			decoded.numbers[tag>>3] = value
		} else {
			decoded.texts[tag>>3], bytes = bytes[:value], bytes[value:]
		}
	}
	return decoded
}

func number(member, value uint64) []byte {
	return binary.AppendUvarint([]byte{byte(member << 3)}, value)
}

func text(member uint64, value []byte) []byte {
	return append(binary.AppendUvarint([]byte{byte(member<<3 | 2)}, uint64(len(value))), value...)
}

type stream struct {
	sync.Mutex
	w      http.ResponseWriter
	isOver bool
}

func (s *stream) send(kind uint64, first, second []byte) {
	s.Lock()
	defer s.Unlock()
	if s.isOver {
		return
	}
	packet := append(number(1, kind), text(content[kind], append(first, second...))...)
	_, _ = s.w.Write(append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(packet))), packet...))
	s.w.(http.Flusher).Flush()
}

func (s *stream) end() {
	s.Lock()
	defer s.Unlock()
	s.isOver = true
}

func (s *stream) passOn(pod net.Conn) {
	buffer := make([]byte, 4096)
	for {
		length, err := pod.Read(buffer)
		if err != nil {
			s.send(closeResponse, number(2, connectionID), nil)
			return
		}
		s.send(data, number(1, connectionID), text(3, buffer[:length]))
	}
}

func serveStream(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/grpc")
	client := &stream{w: w}
	defer client.end()
	var pod net.Conn
	for header := make([]byte, 5); ; {
		if _, err := io.ReadFull(r.Body, header); err != nil {
			return
		}
		bytes := make([]byte, binary.BigEndian.Uint32(header[1:]))
		if _, err := io.ReadFull(r.Body, bytes); err != nil {
			return
		}
		packet := decode(bytes)
		kind := packet.numbers[1]
		request := decode(packet.texts[content[kind]])
		switch kind {
		case dialRequest:
			var err error
			random := number(3, request.numbers[3])
			if pod, err = dial(string(request.texts[2])); err != nil {
				client.send(dialResponse, text(1, []byte(err.Error())), random)
				continue
			}
			defer pod.Close()
			client.send(dialResponse, number(2, connectionID), random)
			go client.passOn(pod)
		case data:
			_, _ = pod.Write(request.texts[3])
		case closeRequest:
			pod.Close()
		}
	}
}
