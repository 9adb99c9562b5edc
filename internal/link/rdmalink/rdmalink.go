// Package rdmalink is the link that moves frames by RDMA writes. docs/internals/rdma.md describes its wire.
//
// A connection is two queue pairs: one for frames, and one for messages, so that these never wait
// behind a frame. The consumer drives the set-up. It picks a route between two ports, and each end
// takes the highest rung of its ladder (dmabuf, peermem, staged) that registers. A probe write then
// proves the pair; if it fails, the end at fault steps down and the consumer joins again.
package rdmalink

import "github.com/penstock-go/penstock/internal/link"

// Kind is the rdma link.
var Kind = link.Kind{Name: link.RDMA, Listen: listen, Dial: dial}
