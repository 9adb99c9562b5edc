// Package rdma writes from registered memory on one host into registered memory on another, over
// InfiniBand or RoCE. The memory may be a GPU's.
//
// It loads libibverbs at run time, so a program that imports it builds without vendor headers and
// starts on a machine without a NIC, where [Ports] and [Open] fail with [ErrUnavailable].
//
// [Open] a port, make a [Domain], and in it register a [Region] and make a [Conn]. Send the peer
// the connection's [Endpoint] and the region's [Remote] by any means; both are plain JSON. After
// [Conn.Connect], one side calls [Conn.Expect] and the other [Conn.Write], and each learns the
// outcome from [Conn.Wait].
//
// Everything is safe for concurrent use. Closing a port or a domain closes what is in it, in the
// order that NICs require. Free memory only after its region is closed.
package rdma
