/* Stands in for the `blscfg` module of Rocky's GRUB, which Debian's lacks.
 *
 * Like the real one, it makes an entry of each file in /boot/loader/entries, and each entry first
 * calls `load_video`. How that went is passed to the kernel, where the test can see it. The file is
 * run as a script, with a function for each key that is not a command. To GRUB, an unknown command
 * succeeds with or without `!`. */

__attribute__((section(".modname"), used)) static const char name[] = "blscfg";
/* GRUB loads no module without this word. */
__attribute__((section(".module_license"), used)) static const char terms[] = "LICENSE=GPLv3+";

int grub_script_execute_sourcecode(const char *source);
void *grub_register_command_prio(const char *name, int (*run)(void), const char *summary,
                                 const char *description, int priority);
void grub_loader_unset(void);

/* The file's own `linux` line has loaded the kernel already. A second one would unload the first
 * last of all, and with it the new arguments. */
static int unload(void) {
    grub_loader_unset();
    return 0;
}

void grub_mod_init(void) {
    grub_register_command_prio("unload", unload, "", "", 0);
    grub_script_execute_sourcecode(
        "function title { true; }\n"
        "function version { set release=$1; }\n"
        "function options {\n"
        "    unload\n"
        "    linux /boot/vmlinuz-$release load_video=$outcome \"$@\"\n"
        "    initrd /boot/initramfs-$release.img\n"
        "}\n"
        "function blscfg {\n"
        "    insmod regexp\n"
        "    for file in /boot/loader/entries/*.conf; do\n"
        "        menuentry \"$file\" {\n"
        "            if ! load_video; then set outcome=failed; else set outcome=ran; fi\n"
        "            source \"$1\"\n"
        "        }\n"
        "    done\n"
        "}\n");
}
