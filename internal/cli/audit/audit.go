// Package audit implements `penstock audit`, which measures how often a running process copies its payload. eBPF programs
// (programs_linux.go, probes_linux.go) count the bytes that system calls and CUDA's copy functions move. Only the payload's
// size comes from the process itself (process_linux.go, and package bytecount). run_linux.go collects the counts, audit.go
// gives the verdict, and render.go prints it.
package audit

import (
	"fmt"
	"strings"
	"time"

	"github.com/penstock-go/penstock/internal/observe/bytecount"
)

// The verdicts.
const (
	ZeroCopy = "zero-copy"
	Copies   = "copies"
	Unknown  = "unknown"
)

// zeroCopyLimit is the copies per payload byte that are allowed for credits, heartbeats and logs.
const zeroCopyLimit = 0.01

// Traffic counts the bytes that the process read (In) and wrote (Out).
type Traffic struct {
	In  uint64 `json:"in"`
	Out uint64 `json:"out"`
}

// CUDA is the bytes that CUDA was asked to copy.
type CUDA struct {
	HostToDevice   uint64 `json:"host_to_device"`
	DeviceToHost   uint64 `json:"device_to_host"`
	HostToHost     uint64 `json:"host_to_host"`
	DeviceToDevice uint64 `json:"device_to_device"` // these do not touch the host, and do not affect the verdict
	// Unsized is the number of calls whose bytes could not be counted.
	Unsized uint64 `json:"unsized_calls"`
}

// Delay is how long runnable threads waited for a CPU, in microseconds. The percentiles are upper bounds, within a factor of
// two.
type Delay struct {
	Count uint64  `json:"count"`
	Mean  float64 `json:"mean"`
	P50   float64 `json:"p50"`
	P99   float64 `json:"p99"`
	Max   float64 `json:"max"`
}

// Ratios is copies per payload byte.
type Ratios struct {
	Socket float64 `json:"socket"`
	File   float64 `json:"file"`
	CUDA   float64 `json:"cuda"`
	Total  float64 `json:"total"`
}

// A Report is the result of an audit.
type Report struct {
	PID     int     `json:"pid"`
	Command string  `json:"command"`
	Seconds float64 `json:"seconds"`
	Verdict string  `json:"verdict"`
	Why     string  `json:"why"`

	Payload uint64            `json:"payload_bytes"`
	Streams []bytecount.Count `json:"streams"`
	Copies  *Ratios           `json:"copies_per_byte"` // nil without payload
	Sockets Traffic           `json:"socket_bytes"`
	Files   Traffic           `json:"file_bytes"` // pipes and devices too
	CUDA    *CUDA             `json:"cuda_bytes"` // nil if it was not watched
	Delay   *Delay            `json:"scheduling_delay_us"`
	// Unseen lists what the audit cannot see.
	Unseen []string `json:"unseen"`

	hasCounters bool
	softRoCE    []string // the Soft-RoCE devices that the process has open
	blindSpot   string   // copies that an audit normally sees, but this one may have missed
}

// setVerdict fills in the verdict from the counts.
func (r *Report) setVerdict() {
	var selfReported []string
	for _, s := range r.Streams {
		r.Payload += s.Bytes
		switch {
		case s.ZeroCopy:
		case s.Link == "local":
			selfReported = append(selfReported, "on the local link, the producer copies frames to or from a ring in host memory")
		case s.Link == "rdma":
			selfReported = append(selfReported, "one end of an rdma stream stages its frames")
		default:
			selfReported = append(selfReported, "the tcp link copies at both ends")
		}
	}
	if len(r.softRoCE) > 0 {
		r.Unseen = append(r.Unseen, strings.Join(r.softRoCE, ", ")+" is Soft-RoCE: the kernel emulates this NIC, and copies every byte with the CPU")
	}
	if r.blindSpot != "" {
		r.Unseen = append(r.Unseen, r.blindSpot)
	}
	r.Unseen = append(r.Unseen, "copies by the CPU within the process, by GPU kernels, CUDA graphs or managed memory, and through mapped files, splice or io_uring",
		"other processes: audit each end of a stream")
	if r.Payload == 0 {
		r.Verdict, r.Why = Unknown, "no payload was streamed during the audit: run it again while frames are flowing"
		if !r.hasCounters {
			r.Why = "the program has no Penstock streams, so there is no payload to compare with"
		}
		return
	}

	per := func(bytes uint64) float64 { return float64(bytes) / float64(r.Payload) }
	c := &Ratios{Socket: per(r.Sockets.In + r.Sockets.Out), File: per(r.Files.In + r.Files.Out)}
	if r.CUDA != nil {
		c.CUDA = per(r.CUDA.HostToDevice + r.CUDA.DeviceToHost + r.CUDA.HostToHost)
	}
	r.Copies, c.Total = c, c.Socket+c.File+c.CUDA
	switch {
	case c.Total >= zeroCopyLimit:
		var parts []string
		for _, part := range []struct {
			ratio float64
			where string
		}{{c.Socket, "through sockets"}, {c.File, "through files and pipes"}, {c.CUDA, "by CUDA to or from the host"}} {
			if part.ratio >= zeroCopyLimit/3 {
				parts = append(parts, ratio(part.ratio)+" "+part.where)
			}
		}
		r.Verdict, r.Why = Copies, ratio(c.Total)+" copies per payload byte: "+strings.Join(parts, ", ")
		if selfReported == nil && c.Socket >= zeroCopyLimit && c.Socket < 0.5 {
			r.Why += "; credits and telemetry use sockets too, which can explain this much when frames are small"
		}
	case selfReported != nil:
		r.Verdict, r.Why = Copies, "no copy was seen in this process, but the stream reports one: "+selfReported[0]
	case r.blindSpot != "":
		r.Verdict, r.Why = Unknown, "no copy was seen, but the audit could not see "+r.blindSpot
	default:
		r.Verdict, r.Why = ZeroCopy, ratio(c.Total)+" copies per payload byte"
		if len(r.softRoCE) > 0 {
			r.Why += ", but the NIC is emulated, so the kernel copies with the CPU"
		}
	}
}

func ratio(x float64) string {
	switch {
	case x == 0:
		return "0"
	case x < 0.00005:
		return "<0.0001"
	case x < 0.1:
		return fmt.Sprintf("%.4f", x)
	}
	return fmt.Sprintf("%.2f", x)
}

// delayBuckets is the length of a histogram whose bucket i counts delays below 2^(i+1) ns.
const delayBuckets = 40

// delayHistogram is one CPU's histogram, in the layout that onSwitch writes.
type delayHistogram struct {
	Sum, Max uint64
	Buckets  [delayBuckets]uint64
}

func summarize(perCPU []delayHistogram) *Delay {
	var all delayHistogram
	d := new(Delay)
	for _, c := range perCPU {
		all.Sum, all.Max = all.Sum+c.Sum, max(all.Max, c.Max)
		for i, n := range c.Buckets {
			all.Buckets[i] += n
			d.Count += n
		}
	}
	if d.Count == 0 {
		return d
	}
	micros := func(ns uint64) float64 { return float64(ns) / float64(time.Microsecond) }
	quantile := func(percent uint64) float64 {
		i := 0
		for seen := all.Buckets[0]; seen*100 < d.Count*percent; seen += all.Buckets[i] {
			i++
		}
		return micros(min(2<<i, all.Max))
	}
	d.Mean, d.P50, d.P99, d.Max = micros(all.Sum/d.Count), quantile(50), quantile(99), micros(all.Max)
	return d
}
