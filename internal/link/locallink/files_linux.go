package locallink

import (
	"context"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/link/sock"
)

// sendFiles passes file descriptors over the second socket.
func sendFiles(conn *sock.Conn, files ...*os.File) error {
	var fds []int
	for _, f := range files {
		fds = append(fds, int(f.Fd()))
	}
	_, _, err := conn.Sockets[1].(*net.UnixConn).WriteMsgUnix([]byte{0}, unix.UnixRights(fds...), nil)
	return err
}

// receiveFiles returns the files of one sendFiles, which must number want. The caller closes them.
func receiveFiles(ctx context.Context, conn *sock.Conn, want int) (files []*os.File, err error) {
	socket, control, n := conn.Sockets[1].(*net.UnixConn), make([]byte, unix.CmsgSpace(want*4)), 0
	err = sock.WithContext(ctx, socket, func() (err error) {
		_, n, _, _, err = socket.ReadMsgUnix(make([]byte, 1), control)
		return err
	})
	messages, _ := unix.ParseSocketControlMessage(control[:max(n, 0)]) // a parse error shows up below, as missing files
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i])
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "shared"))
		}
	}
	if err == nil && len(files) != want {
		err = fmt.Errorf("the peer passed %d file descriptors, not %d", len(files), want)
	}
	if err == nil {
		return files, nil
	}
	for _, f := range files {
		f.Close()
	}
	return nil, err
}
