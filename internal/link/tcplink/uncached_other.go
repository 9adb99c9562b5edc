//go:build !amd64

package tcplink

const bouncePays = false

func copyUncached(dst, src []byte) { copy(dst, src) }
