// Serves a table of certificate chains on loopback, and gives Go's own verdict on each.
//
// It prints a JSON line for each chain, with its name, its port, its caBundle and the error of a real
// handshake, and then the line "listening".
package main

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"math/big"
	"net"
	"os"
	"time"
)

type certificate struct {
	x509.Certificate
	key crypto.Signer
}

// A chain that is valid until a case changes it.
type chain struct {
	root, intermediate, leaf *certificate
	// What is sent and trusted, if not the usual.
	omitIntermediate, trustLeaf, trustIntermediate, selfSigned bool
	// A second root with the same name, after the first in the bundle.
	twin func(*certificate)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func curve(c elliptic.Curve) crypto.Signer { return must(ecdsa.GenerateKey(c, rand.Reader)) }
func rsaKey(bits int) crypto.Signer        { return must(rsa.GenerateKey(rand.Reader, bits)) }

func fresh(name string, isCA bool) *certificate {
	return &certificate{key: curve(elliptic.P256()), Certificate: x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: name},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(1, 0, 0),
		BasicConstraintsValid: true, IsCA: isCA, MaxPathLen: -1,
	}}
}

func (c *certificate) signedBy(issuer *certificate) []byte {
	return must(x509.CreateCertificate(rand.Reader, &c.Certificate, &issuer.Certificate, c.key.Public(), issuer.key))
}

func expire(c *certificate) { c.NotAfter = time.Now().Add(-time.Minute) }

func cases() map[string]func(*chain) {
	_, ten, _ := net.ParseCIDR("10.0.0.0/8")
	_, edwards, _ := ed25519.GenerateKey(rand.Reader)
	all := map[string]func(*chain){
		"valid":                   func(c *chain) {},
		"no-intermediate":         func(c *chain) { c.omitIntermediate = true },
		"trusted-leaf":            func(c *chain) { c.trustLeaf = true },
		"trusted-intermediate":    func(c *chain) { c.trustIntermediate = true },
		"self-signed-authority":   func(c *chain) { c.selfSigned, c.trustLeaf, c.leaf.IsCA = true, true, true },
		"self-signed-elsewhere":   func(c *chain) { c.selfSigned = true },
		"leaf-is-an-authority":    func(c *chain) { c.leaf.IsCA = true },
		"other-name":              func(c *chain) { c.leaf.DNSNames = []string{"other"} },
		"upper-case-name":         func(c *chain) { c.leaf.DNSNames = []string{"LOCALHOST"} },
		"common-name-only":        func(c *chain) { c.leaf.DNSNames = nil },
		"old-root-beside-new":     func(c *chain) { c.twin = expire },
		"new-root-beside-old":     func(c *chain) { expire(c.root); c.twin = func(t *certificate) { t.NotAfter = c.leaf.NotAfter } },
		"old-root-beside-another": func(c *chain) { expire(c.root); c.twin = func(t *certificate) { *t = *fresh("root", true) } },
		"path-too-long":           func(c *chain) { c.root.MaxPathLen, c.root.MaxPathLenZero = 0, true },
		"path-just-short-enough":  func(c *chain) { c.root.MaxPathLen = 1 },
		"second-name-forbidden": func(c *chain) {
			c.root.PermittedDNSDomains = c.leaf.DNSNames
			c.leaf.DNSNames = []string{"localhost", "other"}
		},
		"address-forbidden": func(c *chain) {
			c.root.PermittedIPRanges = []*net.IPNet{ten}
			c.leaf.IPAddresses = []net.IP{{11, 0, 0, 1}}
		},
		"address-permitted": func(c *chain) {
			c.root.PermittedIPRanges = []*net.IPNet{ten}
			c.leaf.IPAddresses = []net.IP{{10, 0, 0, 1}}
		},
		"rsa":                    func(c *chain) { c.root.key, c.leaf.key = rsaKey(2048), rsaKey(2048) },
		"rsa-pss":                func(c *chain) { c.root.key, c.intermediate.SignatureAlgorithm = rsaKey(2048), x509.SHA256WithRSAPSS },
		"rsa-1024-leaf":          func(c *chain) { c.leaf.key = rsaKey(1024) },
		"ed25519":                func(c *chain) { c.root.key, c.leaf.key = edwards, edwards },
		"p384":                   func(c *chain) { c.root.key, c.leaf.key = curve(elliptic.P384()), curve(elliptic.P384()) },
		"p521-leaf":              func(c *chain) { c.leaf.key = curve(elliptic.P521()) },
		"untested-p521-root":     func(c *chain) { c.root.key = curve(elliptic.P521()) },
		"untested-rsa-1024-root": func(c *chain) { c.root.key = rsaKey(1024) },
		"p521-root-expired":      func(c *chain) { c.root.key = curve(elliptic.P521()); expire(c.root) },
	}
	unknown := func(critical bool) []pkix.Extension {
		return []pkix.Extension{{Id: []int{1, 3, 6, 1, 4, 1, 99999}, Critical: critical, Value: []byte{5, 0}}}
	}
	atEachLevel := map[string]func(*certificate){
		"expired":            expire,
		"not-yet-valid":      func(c *certificate) { c.NotBefore = time.Now().Add(time.Hour) },
		"not-an-authority":   func(c *certificate) { c.IsCA = false },
		"no-constraints":     func(c *certificate) { c.IsCA, c.BasicConstraintsValid = false, false },
		"may-not-sign":       func(c *certificate) { c.KeyUsage = x509.KeyUsageDigitalSignature },
		"for-clients":        func(c *certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth} },
		"for-servers":        func(c *certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth} },
		"for-anything":       func(c *certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageAny} },
		"permits-the-name":   func(c *certificate) { c.PermittedDNSDomains = []string{"localhost"} },
		"permits-below-it":   func(c *certificate) { c.PermittedDNSDomains = []string{".localhost"} },
		"permits-another":    func(c *certificate) { c.PermittedDNSDomains = []string{"host"} },
		"excludes-the-name":  func(c *certificate) { c.ExcludedDNSDomains = []string{"localhost"} },
		"unknown-extension":  func(c *certificate) { c.ExtraExtensions = unknown(false) },
		"critical-extension": func(c *certificate) { c.ExtraExtensions = unknown(true) },
		"sha1":               func(c *certificate) { c.SignatureAlgorithm = x509.ECDSAWithSHA1 },
	}
	for name, change := range atEachLevel {
		all["root-"+name] = func(c *chain) { change(c.root) }
		all["intermediate-"+name] = func(c *chain) { change(c.intermediate) }
		all["leaf-"+name] = func(c *chain) { change(c.leaf) }
	}
	return all
}

// Returns what the server sends, and the bundle.
func (c *chain) issue() (sent [][]byte, bundle []byte) {
	issuer := c.intermediate
	if c.selfSigned {
		issuer = c.leaf
	}
	sent = [][]byte{c.leaf.signedBy(issuer), c.intermediate.signedBy(c.root)}
	trusted := [][]byte{c.root.signedBy(c.root)}
	switch {
	case c.trustLeaf:
		trusted = sent[:1]
	case c.trustIntermediate:
		trusted = sent[1:]
	case c.omitIntermediate:
		sent = sent[:1]
	case c.twin != nil:
		twin := *c.root
		c.twin(&twin)
		trusted = append(trusted, twin.signedBy(&twin))
	}
	for _, der := range trusted {
		bundle = append(bundle, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return sent, bundle
}

func serve(listener net.Listener) {
	for {
		connection := must(listener.Accept())
		go func() {
			_, _ = io.Copy(io.Discard, connection)
			connection.Close()
		}()
	}
}

func main() {
	for name, change := range cases() {
		c := chain{root: fresh("root", true), intermediate: fresh("intermediate", true), leaf: fresh("localhost", false)}
		c.leaf.DNSNames = []string{"localhost"}
		change(&c)
		sent, bundle := c.issue()
		own := tls.Certificate{Certificate: sent, PrivateKey: c.leaf.key}
		listener := must(tls.Listen("tcp", ":0", &tls.Config{Certificates: []tls.Certificate{own}}))
		go serve(listener)

		port, roots, verdict := listener.Addr().(*net.TCPAddr).Port, x509.NewCertPool(), ""
		roots.AppendCertsFromPEM(bundle)
		if _, err := tls.Dial("tcp", fmt.Sprint("127.0.0.1:", port), &tls.Config{RootCAs: roots, ServerName: "localhost"}); err != nil {
			verdict = err.Error()
		}
		_ = json.NewEncoder(os.Stdout).Encode(map[string]any{"name": name, "port": port, "bundle": bundle, "error": verdict})
	}
	fmt.Println("listening")
	select {}
}
