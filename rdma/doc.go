// Package rdma writes from registered memory on one host into registered memory on another, over InfiniBand or RoCE. The memory
// may be on a GPU. The package loads libibverbs at run time, so a program builds without vendor headers and starts on a machine
// without a NIC. There, [Ports] and [Open] fail with [ErrUnavailable].
//
// # Making a transfer
//
//  1. On each host, [Open] a port and create a [Domain] (port.go, memory.go).
//  2. Register memory in the domain, as a [Region]: a [Source] at the sender, and a [Target] at the receiver.
//  3. Create a [Conn] in each domain (conn.go). Exchange their [Endpoint] values by any means, and give the sender the target's
//     [Remote]. Both types encode as JSON. Then call [Conn.Connect] on both sides.
//  4. The receiver calls [Conn.Expect], and then tells the sender to start. The sender calls [Conn.Write] (post.go).
//  5. Each side calls [Conn.Wait] to learn that the write is complete (wait.go).
//
// The package example shows these steps on host memory, and examples/rdma-write shows them on GPU memory.
//
// # Errors and closing
//
// A failed request ends its connection. Wait returns an error that wraps a [Status], and lists the usual causes.
//
// Every method is safe for concurrent use. Closing a port or a domain closes everything in it, in the order that NICs require.
// Free memory only after its region has been closed.
package rdma
