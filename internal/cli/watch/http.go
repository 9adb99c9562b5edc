package watch

import (
	"cmp"
	"embed"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
)

//go:embed page
var embedded embed.FS

var page, _ = fs.Sub(embedded, "page")

// policy lets the page load nothing from outside, and turn no text into markup.
const policy = "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

// IsLoopback reports whether a host name or address is this machine's loopback.
func IsLoopback(host string) bool {
	return strings.EqualFold(host, "localhost") || net.ParseIP(strings.Trim(host, "[]")).IsLoopback()
}

// ServeHTTP serves the page and its data, but not to other sites' pages, even by a name that leads here.
func (w *Watcher) ServeHTTP(out http.ResponseWriter, r *http.Request) {
	host, _, err := net.SplitHostPort(r.Host)
	if err != nil {
		host = r.Host
	}
	site, data := r.Header.Get("Sec-Fetch-Site"), strings.HasPrefix(r.URL.Path, "/api/")
	if !IsLoopback(host) || data && site != "" && site != "same-origin" && site != "none" {
		http.Error(out, "open this page as localhost", http.StatusForbidden)
		return
	}
	h := out.Header()
	h.Set("Content-Security-Policy", policy)
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Referrer-Policy", "no-referrer")
	h.Set("Cache-Control", "no-store")
	switch query := r.URL.Query(); r.URL.Path {
	case "/api/state":
		h.Set("Content-Type", "application/json")
		_ = json.NewEncoder(out).Encode(w.state(query.Get("end"))) // it fails only if the browser has gone
	case "/api/preview":
		w.servePreview(out, query.Get("stream"))
	default:
		http.FileServerFS(page).ServeHTTP(out, r)
	}
}

// A state is all that the page shows.
type state struct {
	Streams []streamState `json:"streams"`
	Traces  string        `json:"traces,omitempty"`
	Problem string        `json:"problem,omitempty"`
}

type streamState struct {
	status.Stream
	Gone []goneEnd `json:"gone"`
}

type goneEnd struct {
	status.End
	Silent float64 `json:"silent_seconds"`
}

// sparkSeconds is the history of the ends that are not chosen.
const sparkSeconds = 60

func (w *Watcher) state(chosen string) state {
	w.mu.Lock()
	defer w.mu.Unlock()
	all := state{Streams: []streamState{}, Traces: w.Traces, Problem: w.problem}
	for _, name := range slices.Sorted(maps.Keys(w.streams)) {
		var present []status.End
		gone := []goneEnd{}
		for _, known := range slices.SortedFunc(maps.Values(w.streams[name].ends), byProcess) {
			e := known.End
			if e.Histograms = nil; idText(e.ID) != chosen {
				e.History = e.History[max(len(e.History)-sparkSeconds, 0):]
			}
			if silence := time.Since(known.heard); silence > missedFor && w.nc.IsConnected() {
				gone = append(gone, goneEnd{e, silence.Seconds()})
			} else {
				present = append(present, e)
			}
		}
		all.Streams = append(all.Streams, streamState{status.Assess(name, present), gone})
	}
	return all
}

func idText(id control.ID) string { return fmt.Sprintf("%016x", uint64(id)) }

func byProcess(a, b *end) int {
	return cmp.Or(cmp.Compare(a.Process.Host, b.Process.Host), cmp.Compare(a.Process.PID, b.Process.PID), cmp.Compare(a.ID, b.ID))
}
