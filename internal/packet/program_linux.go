package packet

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/cilium/ebpf/asm"
)

const xdpPass = 2

// program returns the XDP program for a flow. It redirects the flow's packets to the AF_XDP socket of their queue, and
// passes everything else to the network stack. That includes the flow's fragments, its packets with IP options or
// extension headers, and its packets on a queue with no socket.
//
// Every offset is a constant, because the verifier would require CAP_PERFMON for a variable one.
func program(flow Flow, sockets int) asm.Instructions {
	const (
		context, at, end, scratch, value = asm.R1, asm.R2, asm.R3, asm.R4, asm.R5
		mdData, mdEnd, mdQueue           = 0, 4, 16 // struct xdp_md
	)
	need := func(n int32) asm.Instructions {
		return asm.Instructions{asm.Mov.Reg(scratch, at), asm.Add.Imm(scratch, n), asm.JGT.Reg(scratch, end, "pass")}
	}
	// wire returns the value that a native-endian load gives for v in network byte order.
	wire := func(v uint16) int32 { return int32(binary.NativeEndian.Uint16(be.AppendUint16(nil, v))) }
	want := func(offset int16, size asm.Size, v int32) asm.Instructions {
		return asm.Instructions{asm.LoadMem(value, at, offset, size), asm.JNE.Imm(value, v, "pass")}
	}
	wantAddress := func(offset int16, a netip.Addr) (code asm.Instructions) {
		for half := range slices.Chunk(a.AsSlice(), 2) {
			code = append(code, want(offset, asm.Half, wire(be.Uint16(half)))...)
			offset += 2
		}
		return code
	}
	label := func(name string, code asm.Instructions) asm.Instructions {
		code[0] = code[0].WithSymbol(name)
		return code
	}

	code := slices.Concat(
		asm.Instructions{asm.LoadMem(at, context, mdData, asm.Word), asm.LoadMem(end, context, mdEnd, asm.Word)},
		need(14+2*4), // Ethernet and two VLAN tags; any UDP packet is longer
		asm.Instructions{asm.LoadMem(value, at, 12, asm.Half), asm.Add.Imm(at, 14)})
	for _, tag := range []string{"outer", "inner"} {
		code = append(code,
			asm.JEq.Imm(value, wire(etherVLAN), tag),
			asm.JNE.Imm(value, wire(etherQinQ), "network"),
			asm.LoadMem(value, at, 2, asm.Half).WithSymbol(tag),
			asm.Add.Imm(at, 4))
	}
	code = append(code, asm.Mov.Imm(asm.R0, 0).WithSymbol("network"))
	if !flow.Address.Is6() && !flow.Sender.Is6() {
		code = slices.Concat(code,
			asm.Instructions{asm.JNE.Imm(value, wire(etherIPv4), "ipv6")},
			need(20+udpHeader), want(0, asm.Byte, 0x45), want(9, asm.Byte, protocolUDP),
			asm.Instructions{asm.LoadMem(value, at, 6, asm.Half), asm.JSet.Imm(value, wire(0x3fff), "pass")},
			wantAddress(12, flow.Sender), wantAddress(16, flow.Address), want(20+2, asm.Half, wire(flow.Port)),
			asm.Instructions{asm.Ja.Label("take")})
	}
	if !flow.Address.Is4() && !flow.Sender.Is4() {
		code = slices.Concat(code,
			label("ipv6", asm.Instructions{asm.JNE.Imm(value, wire(etherIPv6), "pass")}),
			need(40+udpHeader), want(6, asm.Byte, protocolUDP),
			wantAddress(8, flow.Sender), wantAddress(24, flow.Address), want(40+2, asm.Half, wire(flow.Port)))
	} else {
		code = append(code, asm.Ja.Label("pass").WithSymbol("ipv6"))
	}
	return append(code,
		asm.LoadMem(asm.R2, context, mdQueue, asm.Word).WithSymbol("take"),
		asm.LoadMapPtr(asm.R1, sockets),
		asm.Mov.Imm(asm.R3, xdpPass), // if the queue has no socket
		asm.FnRedirectMap.Call(),
		asm.Return(),
		asm.Mov.Imm(asm.R0, xdpPass).WithSymbol("pass"),
		asm.Return())
}
